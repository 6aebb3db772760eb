//! The filesystems that volumes get, and what mkfs may be told about them.

use std::fmt;

use crate::schema::words;

words! {
    #[serde(rename_all = "lowercase")]
    pub enum Filesystem { Xfs, Ext4 }
}

impl Filesystem {
    /// For a volume whose class and claim name none.
    pub const USUAL: Self = Self::Ext4;

    pub fn parse(name: &str) -> Result<Self, String> {
        match name.to_ascii_lowercase().as_str() {
            "ext4" => Ok(Self::Ext4),
            "xfs" => Ok(Self::Xfs),
            _ => Err(format!("fstype is {name:.40?}, and may be ext4 or xfs")),
        }
    }

    /// mkfs refuses less, or leaves the journal out.
    pub fn least_bytes(self) -> u64 {
        match self {
            Self::Ext4 => 16 << 20,
            Self::Xfs => 300 << 20,
        }
    }

    /// Only flags that shape the filesystem pass, each with one plain value, so none can name another file or device.
    /// A value may be joined to its flag, or follow it after a space.
    pub fn mkfs_arguments(self, options: &str) -> Result<Vec<&str>, String> {
        let (flags, switch): (&[&str], _) = match self {
            Self::Ext4 => (&["-b", "-C", "-E", "-G", "-I", "-i", "-J", "-L", "-m", "-N", "-O", "-T"], None),
            Self::Xfs => (&["-b", "-d", "-i", "-L", "-l", "-m", "-n", "-s"], Some("-K")),
        };
        let is_harmless = |value: &&str| {
            let names_a_device = |part: &str| {
                let key = part.split('=').next().unwrap_or_default();
                ["name", "file", "logdev", "device", "offset"].contains(&key)
            };
            !value.starts_with('-')
                && value.chars().all(|c| c.is_ascii_alphanumeric() || "_=,.^-".contains(c))
                && !value.split(',').any(names_a_device)
        };
        let (mut words, mut arguments) = (options.split_whitespace(), Vec::new());
        while let Some(word) = words.next() {
            if Some(word) == switch {
                arguments.push(word);
                continue;
            }
            let (flag, joined) = word.split_at_checked(2).unwrap_or((word, ""));
            let value = if joined.is_empty() { words.next() } else { Some(joined) };
            let Some(value) = value.filter(is_harmless).filter(|_| flags.contains(&flag)) else {
                let (flags, value) = (flags.join(", "), value.unwrap_or_default());
                return Err(format!(
                    "{flag:.9?} with {value:.100?}: mkfs.{self} is given only {flags}, each with a plain value"
                ));
            };
            arguments.extend([flag, value]);
        }
        Ok(arguments)
    }
}

impl fmt::Display for Filesystem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Ext4 { "ext4" } else { "xfs" })
    }
}

#[cfg(test)]
mod tests {
    use super::Filesystem::{Ext4, Xfs};

    #[test]
    fn mkfs_options_cannot_reach_beyond_the_volume() {
        assert_eq!(
            Xfs.mkfs_arguments("-m crc=1,reflink=0 -K -Ldb").unwrap(),
            ["-m", "crc=1,reflink=0", "-K", "-L", "db"]
        );
        for options in [
            "/dev/sda",
            "-f",
            "-L",
            "-l logdev=sda",
            "-llogdev=sda",
            "-d size=1g,name=x",
            "-L a;b",
            "-L -f",
            "-p x",
            "-é",
        ] {
            assert!(Xfs.mkfs_arguments(options).is_err(), "{options}");
        }
        for options in ["-d etc", "-J device=LABEL=x", "-K", "-L $(id)"] {
            assert!(Ext4.mkfs_arguments(options).is_err(), "{options}");
        }
    }
}
