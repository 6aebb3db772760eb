//! What this machine can run.

use std::{io::Write, process::Command};

use crate::harness;

/// Whether a lab can run here. If not it says why, in one line; with CI=true that is a failure.
pub(crate) fn can_run(lab: &str, tools: &[&str], device_node: &str) -> bool {
    let missing =
        tools.iter().find(|tool| !harness::succeeds(Command::new("sh").args(["-c", "command -v \"$0\"", tool])));
    let obstacle = if !nix::unistd::geteuid().is_root() {
        "it needs root".to_owned()
    } else if let Some(tool) = missing {
        format!("{tool} is not installed")
    } else if !std::path::Path::new(device_node).exists() {
        format!("there is no {device_node}")
    } else {
        return true;
    };
    skip(lab, &obstacle);
    false
}

pub(crate) fn skip(lab: &str, obstacle: &str) {
    assert!(std::env::var("CI").as_deref() != Ok("true"), "{lab} cannot run: {obstacle}");
    // Past the test runner's capture, which would hide the line.
    std::io::stderr().write_all(format!("skipped {lab}: {obstacle}\n").as_bytes()).unwrap();
}

/// Runs a system tool that has to succeed, and returns what it printed.
pub(crate) fn tool(program: &str, arguments: &[&str]) -> String {
    harness::stdout(Command::new(program).args(arguments))
}
