//! Running the programs that deploy/Containerfile puts in the image.

use std::ffi::OsStr;

use tokio::process::Command;
use tonic::Status;
use varve_proto::names::one_line;

use super::failed;

/// Gives what it printed.
pub(super) fn run<'a>(
    program: &str,
    arguments: impl IntoIterator<Item = &'a OsStr>,
) -> impl Future<Output = Result<String, Status>> {
    let output = Command::new(program).args(arguments).output();
    async move {
        let output = output.await.map_err(failed(format!("run {program}")))?;
        if output.status.success() {
            return Ok(String::from_utf8_lossy(&output.stdout).into());
        }
        Err(Status::internal(format!("{program} failed: {}", one_line(String::from_utf8_lossy(&output.stderr).trim()))))
    }
}

pub(super) async fn load_module(name: &str) -> Result<(), Status> {
    run("modprobe", [name.as_ref()]).await.map(drop)
}
