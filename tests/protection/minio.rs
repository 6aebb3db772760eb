//! A real S3 server with one bucket. The tests and the benchmarks share it.

use std::{
    fs::File,
    path::Path,
    process::{Child, Command},
};

use tempfile::TempDir;

use crate::harness::{Cluster, free_ports, stdout, succeeds, wait_until};

pub(crate) const BUCKET: &str = "backups";
pub(crate) const KEYS: [(&str, &str); 2] =
    [("AWS_ACCESS_KEY_ID", "varve-tests"), ("AWS_SECRET_ACCESS_KEY", "a-secret-for-the-tests")];

pub(crate) struct Minio {
    process: Child,
    address: String,
    pub(crate) port: u16,
    _dir: TempDir,
}

impl Minio {
    pub(crate) fn start(parent: &Path) -> Self {
        Self::start_on(parent, "127.0.0.1")
    }

    /// Call it in a network namespace with no way out.
    pub(crate) fn start_on(parent: &Path, address: &str) -> Self {
        let (dir, port) = (TempDir::with_prefix_in("minio-", parent).unwrap(), free_ports());
        let mut command = Command::new("minio");
        command.args(["server", "--quiet", "--address", &format!("{address}:{port}"), "--certs-dir", "certs", "data"]);
        command.envs([("MINIO_ROOT_USER", KEYS[0].1), ("MINIO_ROOT_PASSWORD", KEYS[1].1)]);
        command.envs([("MINIO_UPDATE", "off"), ("MINIO_BROWSER", "off"), ("MINIO_CI_CD", "on")]);
        let log = File::create(dir.path().join("log")).unwrap();
        let process = command.current_dir(&dir).stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap();
        let minio = Self { process, address: address.into(), port, _dir: dir };
        wait_until("MinIO has the bucket", || succeeds(minio.curl("").args(["-X", "PUT"])));
        minio
    }

    pub(crate) fn url(&self) -> String {
        format!("http://{}:{}", self.address, self.port)
    }

    /// A signed request. `path` follows the bucket's name.
    pub(crate) fn curl(&self, path: &str) -> Command {
        let (mut command, user) = (Command::new("curl"), format!("{}:{}", KEYS[0].1, KEYS[1].1));
        command.args(["-fsS", "--noproxy", "*", "--aws-sigv4", "aws:amz:us-east-1:s3", "--user", &user]);
        command.args(["-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]);
        command.arg(format!("{}/{BUCKET}{path}", self.url()));
        command
    }
}

/// Gives a cluster the bucket, as it answers on that port.
pub(crate) fn use_bucket(cluster: &Cluster, port: u16, flags: &str) {
    let line = format!("backup store set --endpoint http://127.0.0.1:{port} --bucket {BUCKET}/site {flags}");
    stdout(cluster.command(&line).envs(KEYS));
}

impl Drop for Minio {
    fn drop(&mut self) {
        let _ = (self.process.kill(), self.process.wait());
    }
}
