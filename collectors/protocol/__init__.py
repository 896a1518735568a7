"""Pure decoders, from bytes to typed records. All knowledge of SGLang's releases lives here."""
