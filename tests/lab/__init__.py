"""A throwaway machine for the tests, the demo and the benchmark: real CLIs, a scripted model, and no account."""
