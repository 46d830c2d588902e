"""The `std::` modules in .cube, and the Python launchers of `cubec.ops`."""
