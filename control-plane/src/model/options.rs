//! The services that a volume has. [`Options`] is stored, and the order of its fields is the format.

use serde::{Deserialize, Serialize};
use varve_types::{Ceilings, PriorityClass, Rates, SectorSize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Options {
    /// These five stay as they are when the volume is made.
    pub is_encrypted: bool,
    pub is_authenticated: bool,
    pub sector: SectorSize,
    /// At least 1.
    pub max_namespaces: u32,
    pub reduction: Reduction,
    pub is_compressed: bool,
    pub ceilings: Ceilings,
    pub priority: PriorityClass,
}

/// What whoever mounts a volume puts on top of it. It is on record here so that snapshots and clones have it too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reduction {
    pub compresses: bool,
    pub deduplicates: bool,
}

impl Default for Options {
    fn default() -> Self {
        let (sector, reduction, ceilings, priority) = Default::default();
        let (is_encrypted, is_authenticated, is_compressed) = (false, false, false);
        Self { is_encrypted, is_authenticated, sector, max_namespaces: 1, reduction, is_compressed, ceilings, priority }
    }
}

/// The options that a request names.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Wishes {
    pub is_encrypted: Option<bool>,
    pub is_authenticated: Option<bool>,
    pub sector: Option<SectorSize>,
    pub max_namespaces: Option<u32>,
    pub host_compresses: Option<bool>,
    pub host_deduplicates: Option<bool>,
    pub is_compressed: Option<bool>,
    pub ceilings: Rates<Option<u64>>,
    pub priority: Option<PriorityClass>,
}

impl Wishes {
    pub fn over(self, base: Options) -> Options {
        let ceiling = |index: usize| self.ceilings.into_array()[index].unwrap_or(base.ceilings.into_array()[index]);
        Options {
            is_encrypted: self.is_encrypted.unwrap_or(base.is_encrypted),
            is_authenticated: self.is_authenticated.unwrap_or(base.is_authenticated),
            sector: self.sector.unwrap_or(base.sector),
            max_namespaces: self.max_namespaces.unwrap_or(base.max_namespaces).max(1),
            reduction: Reduction {
                compresses: self.host_compresses.unwrap_or(base.reduction.compresses),
                deduplicates: self.host_deduplicates.unwrap_or(base.reduction.deduplicates),
            },
            is_compressed: self.is_compressed.unwrap_or(base.is_compressed),
            ceilings: std::array::from_fn(ceiling).into(),
            priority: self.priority.unwrap_or(base.priority),
        }
    }

    /// No volume opts out of the protection that its pool has.
    pub fn within(self, pool: Options) -> Self {
        Self {
            is_encrypted: self.is_encrypted.map(|wish| wish || pool.is_encrypted),
            is_authenticated: self.is_authenticated.map(|wish| wish || pool.is_authenticated),
            ..self
        }
    }
}

impl Options {
    /// The first of its lasting options that `asked` differs in, as what the volume has.
    pub fn lasting_difference(self, asked: Self) -> Option<String> {
        let either = |has: bool, what: &str| if has { what.to_owned() } else { format!("no {what}") };
        Some(match () {
            () if self.is_encrypted != asked.is_encrypted => either(self.is_encrypted, "encryption"),
            () if self.is_authenticated != asked.is_authenticated => either(self.is_authenticated, "authentication"),
            () if self.sector != asked.sector => format!("sectors of {} bytes", self.sector.bytes()),
            () if self.max_namespaces != asked.max_namespaces => {
                format!("up to {} namespace(s) in its subsystem", self.max_namespaces)
            }
            () if self.reduction.compresses != asked.reduction.compresses => {
                either(self.reduction.compresses, "client compression")
            }
            () if self.reduction != asked.reduction => either(self.reduction.deduplicates, "client deduplication"),
            () => return None,
        })
    }
}
