//! The exports on disk, a file for each: a version byte, and then the `Export` message.
//!
//! The file `whole` says that no export is missing. Without it the agent cannot tell a stranger from a host whose
//! export it has lost.

use std::{
    fs::{self, DirBuilder, File, TryLockError},
    io::{self, ErrorKind, Write},
    os::unix::fs::DirBuilderExt,
    path::PathBuf,
};

use atomic_write_file::AtomicWriteFile;
use prost::Message;
use varve_proto::pools::Export;

const VERSION: u8 = 1;
const WHOLE: &str = "whole";
const EXTENSION: &str = "export";

pub(crate) struct Records {
    dir: PathBuf,
    /// Locked for as long as the agent runs.
    handle: File,
}

impl Records {
    /// With the exports that it has.
    pub(crate) fn open(dir: PathBuf) -> io::Result<(Self, Vec<Export>)> {
        DirBuilder::new().recursive(true).mode(0o700).create(&dir)?;
        let handle = File::open(&dir)?;
        handle.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => io::Error::other("another agent uses it"),
            TryLockError::Error(error) => error,
        })?;
        let (records, mut exports) = (Self { dir, handle }, Vec::new());
        for entry in fs::read_dir(&records.dir)? {
            let path = entry?.path();
            if path.extension().is_none_or(|extension| extension != EXTENSION) {
                continue;
            }
            let export = match fs::read(&path)?.split_first() {
                Some((&VERSION, message)) => Export::decode(message).ok(),
                Some((&newer, _)) if newer > VERSION => {
                    return Err(io::Error::other(format!(
                        "{} has version {newer}, from a newer release",
                        path.display()
                    )));
                }
                _ => None,
            };
            match export.filter(|export| path == records.dir.join(file_name(export))) {
                Some(export) => exports.push(export),
                None => {
                    tracing::warn!("{} is damaged, and its export has to be set again", path.display());
                    records.remove_file(WHOLE)?;
                    fs::remove_file(path)?;
                }
            }
        }
        Ok((records, exports))
    }

    pub(crate) fn is_whole(&self) -> bool {
        self.dir.join(WHOLE).exists()
    }

    pub(crate) fn set_whole(&self) -> io::Result<()> {
        self.write(WHOLE, &[])
    }

    pub(crate) fn put(&self, export: &Export) -> io::Result<()> {
        self.write(&file_name(export), &export.encode_to_vec())
    }

    pub(crate) fn remove(&self, export: &Export) -> io::Result<()> {
        self.remove_file(&file_name(export))
    }

    fn write(&self, name: &str, contents: &[u8]) -> io::Result<()> {
        let mut file = AtomicWriteFile::open(self.dir.join(name))?;
        file.write_all(&[&[VERSION], contents].concat())?;
        file.commit()
    }

    fn remove_file(&self, name: &str) -> io::Result<()> {
        match fs::remove_file(self.dir.join(name)) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
            _ => self.handle.sync_all(),
        }
    }
}

fn file_name(export: &Export) -> String {
    format!("{}.{EXTENSION}", export.identity)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exports_come_back_and_damage_calls_for_a_restore() {
        let dir = tempfile::tempdir().unwrap();
        let open = || Records::open(dir.path().into()).map_err(|error| error.to_string());
        let export = |identity: &str| Export { identity: identity.into(), generation: 7, ..Default::default() };
        let (records, _) = open().unwrap();
        assert!(!records.is_whole() && open().is_err_and(|error| error.contains("another agent")));
        records.put(&export("a")).and(records.put(&export("b"))).and(records.set_whole()).unwrap();
        drop(records);
        assert!(open().is_ok_and(|(records, exports)| records.is_whole() && exports.len() == 2));

        fs::write(dir.path().join("b.export"), [VERSION]).unwrap();
        assert!(open().is_ok_and(|(records, exports)| !records.is_whole() && exports == [export("a")]));
        fs::write(dir.path().join("b.export"), [VERSION + 1]).unwrap();
        assert!(open().is_err_and(|error| error.contains("newer release")));
    }
}
