"""Count who holds a pool's pages, and decide which are given up first."""
