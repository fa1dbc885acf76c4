//! Runs language models whose weights and context are larger than GPU memory.
