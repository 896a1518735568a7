"""See what every data-parallel rank of an SGLang fleet is doing."""
