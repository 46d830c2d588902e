"""Support for editors and notebooks. Only `server` needs pygls, `lexer` Pygments and `notebook` IPython."""
