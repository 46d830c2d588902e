"""The compiler: syntax, check, lower, passes, emit. It never imports the runtime."""
