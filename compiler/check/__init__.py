"""Names, types and comptime: syntax tree to typed AST."""
