//! docs/disaster-recovery.md, as it is written.

use std::process::Command;

use crate::manual;

/// Runs the shell blocks under a heading, in the folder and environment of `like`. Returns what they printed.
pub(crate) fn follow(heading: &str, like: &Command, given: &[(&str, &str)]) -> String {
    let text = manual::read("docs/disaster-recovery.md");
    let section = text.split_once(&format!("# {heading}\n")).unwrap().1.split("\n##").next().unwrap();
    let script: String = manual::shell_blocks(section).collect();
    assert!(!script.is_empty(), "{heading}");
    manual::run(&script, like, given)
}
