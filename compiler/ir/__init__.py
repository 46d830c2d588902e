"""The structured IR that passes rewrite and emitters print."""
