"""Turns a block kernel into a unit kernel: layouts, tiles, rings and barriers."""
