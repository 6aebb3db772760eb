//! A thin, log-structured volume on segments and a journal.
