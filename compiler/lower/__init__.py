"""Typed AST to IR: calls inline, structs flatten, indexing becomes arithmetic and a guard."""
