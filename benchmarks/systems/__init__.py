"""One file per system. Each is a program that carries out one case in a process of its own."""
