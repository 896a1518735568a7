"""The grammar of SGLang's log."""
