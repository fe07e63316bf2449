"""The benchmarks and the tests share this code. It is not part of the installed package."""
