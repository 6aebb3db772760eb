//! The Ops kinds. Each resource asks for one action on one target, and stays as the record of it.

pub mod backup;
pub mod cluster;
pub mod control_plane;
pub mod device;
pub mod discover;
pub mod group_snapshot;
pub mod node;
pub mod pool;
pub mod replication;
pub mod volume;

use kube::core::Rule;

use crate::{
    common::{Labels, Step, Time},
    schema::words,
};

words! {
    pub enum Phase { Pending, Running, Succeeded, Failed, Aborted }
}

impl Phase {
    pub fn is_final(self) -> bool {
        !matches!(self, Self::Pending | Self::Running)
    }
}

/// What the statuses of all kinds have in common.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Progress {
    pub phase: Option<Phase>,
    pub step: Option<Step>,
    pub message: Option<String>,
    pub started_at: Option<Time>,
    pub completed_at: Option<Time>,
    pub observed_generation: Option<i64>,
    pub memo: Labels,
}

pub trait HasProgress {
    fn progress(&self) -> Progress;
    fn set_progress(&mut self, progress: Progress);
}

/// A status with the fields of [`Progress`], and these.
macro_rules! status {
    ($name:ident { $($fields:tt)* }) => {
        crate::schema::parts! {
            pub struct $name {
                pub phase: Option<super::Phase>,
                /// It is stored before the step does anything. Once the operation has ended, it is the last one.
                pub step: Option<crate::common::Step>,
                /// What it waits for, or why it ended as it did.
                pub message: Option<String>,
                /// When it got its turn.
                pub started_at: Option<crate::common::Time>,
                pub completed_at: Option<crate::common::Time>,
                /// The generation of the spec that this status answers.
                pub observed_generation: Option<i64>,
                /// What one step notes for later ones. It is no part of the API.
                pub memo: Option<crate::common::Labels>,
                $($fields)*
            }
        }

        impl super::HasProgress for $name {
            fn progress(&self) -> super::Progress {
                let Self { phase, step, message, started_at, completed_at, observed_generation, memo, .. } = self.clone();
                let memo = memo.unwrap_or_default();
                super::Progress { phase, step, message, started_at, completed_at, observed_generation, memo }
            }

            fn set_progress(&mut self, progress: super::Progress) {
                (self.phase, self.step, self.message) = (progress.phase, progress.step, progress.message);
                (self.started_at, self.completed_at) = (progress.started_at, progress.completed_at);
                self.observed_generation = progress.observed_generation;
                self.memo = Some(progress.memo).filter(|memo| !memo.is_empty());
            }
        }
    };
}

use status;

fn closed_once_ended() -> Rule {
    let is_open = "oldSelf.?status.?phase.orValue('Pending') in ['Pending', 'Running']";
    Rule::new(format!("{is_open} || self.spec.abort == oldSelf.spec.abort"))
        .message("an operation that has ended cannot be changed: create another")
}
