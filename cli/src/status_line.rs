//! A line on the terminal that says how far a long command is.

use std::io::{self, IsTerminal, Write};

/// It is gone once this is dropped. Where standard error is no terminal, it shows nothing.
#[derive(Default)]
pub(crate) struct StatusLine {
    is_shown: bool,
}

impl StatusLine {
    pub(crate) fn show(&mut self, text: &str) {
        if io::stderr().is_terminal() {
            self.is_shown = true;
            // It must not wrap, or it could not be erased. A terminal that has gone is no reason to stop the command.
            _ = write!(io::stderr(), "\r\x1b[K\x1b[?7l{}\x1b[?7h", text.replace(char::is_control, " "));
        }
    }
}

impl Drop for StatusLine {
    fn drop(&mut self) {
        if self.is_shown {
            self.show("");
        }
    }
}
