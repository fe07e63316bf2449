"""What the benchmarks and the tests share. Not part of the installed package."""
