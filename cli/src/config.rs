//! `client.toml`: where the control plane is, and who we are to it.

use std::{
    env,
    fs::File,
    io::{Read, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, ensure};
use atomic_write_file::AtomicWriteFile;
use serde::{Deserialize, Deserializer, Serialize, de::DeserializeOwned};
use varve_proto::dial::Directory;

pub(crate) const FILE_NAME: &str = "client.toml";
const MAX_FILE_BYTES: u64 = 64 << 10;

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ClientConfig {
    /// The URL of each replica.
    #[serde(deserialize_with = "one_or_many")]
    pub(crate) control_plane: Vec<String>,
    /// In the file, a relative path starts at the file's folder.
    pub(crate) tls_dir: PathBuf,
    pub(crate) cluster: Option<String>,
}

impl ClientConfig {
    /// Reads the file that `--config` or else `VARVE_CONFIG` names.
    pub(crate) fn find(flag: Option<&Path>) -> Result<Self> {
        let variable = env::var_os("VARVE_CONFIG").filter(|path| !path.is_empty()).map(PathBuf::from);
        let path = flag.or(variable.as_deref()).context(
            "no control plane is configured: point VARVE_CONFIG or --config at a client.toml (`varve dev up DIR` \
             writes one)",
        )?;
        Self::load(path)
    }

    /// `path` is the file, or the folder that holds it.
    pub(crate) fn load(path: &Path) -> Result<Self> {
        let path = if path.is_dir() { &path.join(FILE_NAME) } else { path };
        let mut config: Self = read_toml(path)?;
        ensure!(!config.control_plane.is_empty(), "{} lists no control plane", path.display());
        ensure!(!config.tls_dir.starts_with("~"), "{}: tls_dir begins with ~: write the path in full", path.display());
        // Beside the real file, so that a link to it works from anywhere.
        let real = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        config.tls_dir = real.parent().unwrap_or(Path::new("")).join(&config.tls_dir);
        Ok(config)
    }

    pub(crate) fn directory(&self) -> Directory {
        Directory::Folder { urls: self.control_plane.clone(), tls_dir: self.tls_dir.clone() }
    }
}

fn one_or_many<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a URL or a list of URLs")]
    enum Urls {
        One(String),
        Many(Vec<String>),
    }
    Ok(match Urls::deserialize(deserializer)? {
        Urls::One(url) => vec![url],
        Urls::Many(urls) => urls,
    })
}

pub(crate) fn read_toml<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let name = path.display();
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes));
    ensure!(read.with_context(|| format!("cannot read {name}"))? as u64 <= MAX_FILE_BYTES, "{name} is over 64 KiB");
    let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    let text = text.with_context(|| format!("{name} is not UTF-8 text: save it as UTF-8"))?;
    let text = text.trim_start_matches('\u{feff}');
    toml::from_str(text).map_err(|error| {
        let before = &text[..text.floor_char_boundary(error.span().map_or(0, |span| span.start))];
        let key = before.rsplit('\n').next().and_then(|line| line.split_once('=')).map(|(key, _)| key.trim());
        let key = key.map(|key| format!(" (the value of {key})")).unwrap_or_default();
        anyhow!("{name}, line {}: {}{key}", before.split('\n').count(), error.message())
    })
}

pub(crate) fn write_toml(path: &Path, value: &impl Serialize) -> Result<()> {
    replace_file(path, &toml::to_string(value)?)
}

/// After a crash the file has its old contents or its new ones.
pub(crate) fn replace_file(path: &Path, text: &str) -> Result<()> {
    let replace = || {
        let mut file = AtomicWriteFile::open(path)?;
        file.write_all(text.as_bytes())?;
        file.commit()
    };
    replace().with_context(|| format!("cannot write {}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(bytes: &[u8]) -> Result<ClientConfig> {
        let dir = tempfile::tempdir().unwrap();
        std::fs::write(dir.path().join(FILE_NAME), bytes).unwrap();
        ClientConfig::load(dir.path())
    }

    #[test]
    fn files_from_any_editor_are_read() {
        let expected = ClientConfig { control_plane: vec!["a:1".into()], tls_dir: "/tls".into(), cluster: None };
        for text in ["control_plane = ['a:1']\ntls_dir = '/tls'\n", "\u{feff}control_plane='a:1'\r\ntls_dir='/tls'"] {
            assert_eq!(load(text.as_bytes()).unwrap(), expected);
        }
    }

    #[test]
    fn mistakes_are_named_with_their_line() {
        let cases: [(&[u8], &str); 8] = [
            (b"control_plane = 'a:1'\ntls-dir = 'x'", "line 2: unknown field `tls-dir`"),
            (b"tls_dir = 'x'\n\ncontrol_plane = 5", "line 3: expected a URL"),
            (b"tls_dir = 'x'\ncontrol_plane = []", "lists no control plane"),
            (b"tls_dir = 4", "line 1: invalid type: integer `4`, expected path string (the value of tls_dir)"),
            (b"tls_dir = 'x'\r\ncluster = main", "line 2: string values must be quoted"),
            (b"tls_dir = 'x'\r\ncluster = True", "(the value of cluster)"),
            (b"tls_dir = '~/tls'\ncontrol_plane = 'a:1'", "tls_dir begins with ~"),
            (b"\xff\xfec\0o\0", "save it as UTF-8"),
        ];
        for (bytes, expected) in cases {
            let message = load(bytes).unwrap_err().to_string();
            assert!(message.contains(expected), "{message}");
        }
    }
}
