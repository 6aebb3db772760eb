//! Opens a device exclusively and says what it holds.
