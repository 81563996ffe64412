//! The commands that act on keys, and the console.
