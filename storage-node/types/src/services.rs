//! How a volume stores its blocks, who may reach it, and how much of a node it gets.

use serde::{Deserialize, Serialize};

use crate::{BLOCK_BYTES, KeyId, PoolId, SubsystemId};

/// The unit in which hosts address a volume.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum SectorSize {
    /// A whole block.
    #[default]
    Block,
    /// 512 bytes.
    Small,
}

impl SectorSize {
    pub fn new(bytes: u32) -> Option<Self> {
        [Self::Block, Self::Small].into_iter().find(|size| size.bytes() == bytes)
    }

    pub const fn bytes(self) -> u32 {
        match self {
            Self::Block => BLOCK_BYTES,
            Self::Small => 512,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Encoding {
    pub sector: SectorSize,
    /// It concerns new writes only, and may change at any time.
    pub is_compressed: bool,
    pub key: Option<KeyId>,
}

/// One value for each thing that a ceiling can be put on. Bytes and commands are per second.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rates<T> {
    pub commands: T,
    pub bytes: T,
    pub read_bytes: T,
    pub write_bytes: T,
}

impl<T> Rates<T> {
    pub fn into_array(self) -> [T; 4] {
        [self.commands, self.bytes, self.read_bytes, self.write_bytes]
    }
}

impl<T> From<[T; 4]> for Rates<T> {
    fn from([commands, bytes, read_bytes, write_bytes]: [T; 4]) -> Self {
        Self { commands, bytes, read_bytes, write_bytes }
    }
}

/// 0 is unlimited.
pub type Ceilings = Rates<u64>;

/// How much of a pool's ceilings one node could use, in thousandths.
pub type Demand = Rates<u16>;

/// The demand of a node whose commands have had to wait.
pub const FULL_DEMAND: u16 = 1000;

/// What the heads on one node may use of a pool that has ceilings.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Allowance {
    pub of_pool: Ceilings,
    pub share: Ceilings,
}

impl Allowance {
    /// What is left for the user with index `own` when the share is divided. The parts add up to the share. One who wants
    /// less than an even part gets what it wants, and the others split the rest.
    pub fn part(self, demands: &[Demand], own: usize) -> Self {
        let part = |rate: usize| {
            let wanted = demands.iter().map(|demand| demand.into_array()[rate]).zip(0..).collect();
            fair_part(self.share.into_array()[rate], self.of_pool.into_array()[rate], wanted, own)
        };
        Self { share: std::array::from_fn(part).into(), ..self }
    }
}

fn fair_part(share: u64, ceiling: u64, mut demands: Vec<(u16, usize)>, own: usize) -> u64 {
    /// Rates are counted in such fractions.
    const SCALE: u128 = 1_000_000;
    demands.sort_unstable();
    let (count, mut left, mut got) = (demands.len() as u128, u128::from(share) * SCALE, 0);
    // Whatever they want, so that a few commands of a quiet user need not wait for a new part.
    let standing = left / 50 / count;
    for ((demand, user), served) in demands.into_iter().zip(0..) {
        let wanted = u128::from(demand) * u128::from(ceiling) * SCALE / u128::from(FULL_DEMAND);
        let part = wanted.max(standing).min(left / (count - served));
        left -= part;
        got += if user == own { part } else { 0 };
    }
    // 0 would be unlimited.
    u64::try_from((got + left / count) / SCALE).unwrap_or(share).max(1).min(share)
}

/// While a volume is busy, those of a lower class on its head are held to one command at a time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum PriorityClass {
    Low,
    #[default]
    Normal,
    High,
}

impl std::str::FromStr for PriorityClass {
    type Err = &'static str;

    /// Kubernetes manifests have numbers too, where 0 is the usual class.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match (text.trim().to_ascii_lowercase().as_str(), text.trim().parse::<u32>()) {
            ("low", _) => Ok(Self::Low),
            ("normal" | "default" | "", _) | (_, Ok(0)) => Ok(Self::Normal),
            ("high", _) | (_, Ok(_)) => Ok(Self::High),
            _ => Err("write low, normal or high"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Quality {
    pub pool: PoolId,
    pub ceilings: Ceilings,
    pub priority: PriorityClass,
}

/// A volume's place in a subsystem that it shares.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sharing {
    pub subsystem: SubsystemId,
    /// Never 0.
    pub namespace: u16,
}

impl Sharing {
    pub const MAX_NAMESPACES: u16 = 48;
}
