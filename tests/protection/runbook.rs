//! docs/disaster-recovery.md, as it is written.

use std::{path::Path, process::Command};

use crate::harness::{VARVE, stdout};

const TEXT: &str = include_str!("../../docs/disaster-recovery.md");

/// Runs the shell blocks under a heading, in the folder and environment of `like`. Returns what they printed.
pub(crate) fn follow(heading: &str, like: &Command, given: &[(&str, &str)]) -> String {
    let section = TEXT.split_once(&format!("# {heading}\n")).unwrap().1.split("\n##").next().unwrap();
    let script: String = section.split("```sh\n").skip(1).map(|block| block.split_once("```").unwrap().0).collect();
    assert!(!script.is_empty(), "{heading}");
    let path = format!("{}:{}", Path::new(VARVE).parent().unwrap().display(), std::env::var("PATH").unwrap());
    let mut shell = Command::new("bash");
    shell.args(["-euo", "pipefail", "-c", &script]).env("PATH", path).envs(given.iter().copied());
    shell.envs(like.get_envs().filter_map(|(name, value)| Some((name, value?))));
    stdout(shell.current_dir(like.get_current_dir().unwrap_or(&std::env::temp_dir())))
}
