//! The rules of persistent reservations, as functions of the stored state.

use varve_types::{
    HostId,
    ReservationKind::{self, *},
    Reservations,
};

use crate::wire::{
    command::{Command, nvm},
    status::Status,
};

const CONFLICT: Status = Status::RESERVATION_CONFLICT;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Use {
    Read,
    Write,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Change {
    Register,
    Unregister {
        ignores_key: bool,
    },
    Replace {
        ignores_key: bool,
    },
    Acquire(ReservationKind),
    /// With or without abort: the commands of a host that loses its access are always ended.
    Preempt(Option<ReservationKind>),
    Release(Option<ReservationKind>),
    Clear,
}

fn is_held_by_all(kind: ReservationKind) -> bool {
    matches!(kind, WriteExclusiveAllRegistrants | ExclusiveAccessAllRegistrants)
}

pub(super) fn holds(state: &Reservations, host: &HostId) -> bool {
    state
        .held
        .is_some_and(|(kind, holder)| holder == *host || is_held_by_all(kind) && state.registrants.contains_key(host))
}

pub(super) fn allows(state: &Reservations, host: &HostId, wanted: Use) -> bool {
    match state.held {
        None => true,
        Some((WriteExclusive | WriteExclusiveRegistrantsOnly | WriteExclusiveAllRegistrants, _))
            if wanted == Use::Read =>
        {
            true
        }
        Some((WriteExclusive | ExclusiveAccess, holder)) => holder == *host,
        Some(_) => state.registrants.contains_key(host),
    }
}

impl Change {
    pub(super) fn parse(command: &Command) -> Result<Self, Status> {
        let [flags, kind, ..] = command.dword10.to_bytes();
        let (ignores_key, kind) = (flags & 1 << 3 != 0, ReservationKind::from_code(kind));
        Ok(match (command.opcode, flags & 0b111) {
            (nvm::RESERVATION_REGISTER, 0) => Self::Register,
            (nvm::RESERVATION_REGISTER, 1) => Self::Unregister { ignores_key },
            (nvm::RESERVATION_REGISTER, 2) => Self::Replace { ignores_key },
            _ if ignores_key => return Err(Status::INVALID_FIELD),
            (nvm::RESERVATION_ACQUIRE, 0) => Self::Acquire(kind.ok_or(Status::INVALID_FIELD)?),
            (nvm::RESERVATION_ACQUIRE, 1 | 2) => Self::Preempt(kind),
            (nvm::RESERVATION_RELEASE, 0) => Self::Release(kind),
            (nvm::RESERVATION_RELEASE, 1) => Self::Clear,
            _ => return Err(Status::INVALID_FIELD),
        })
    }

    /// `keys` are the host's present one, and then its new one or the one to preempt.
    pub(super) fn apply(
        self,
        state: &Reservations,
        host: HostId,
        [key, other_key]: [u64; 2],
    ) -> Result<Reservations, Status> {
        let (mut next, registered) = (state.clone(), state.registrants.get(&host).copied());
        let may_act = match self {
            Self::Register => {
                registered.map_or(state.registrants.len() < Reservations::MAX_REGISTRANTS, |it| it == other_key)
            }
            Self::Unregister { ignores_key: true } | Self::Replace { ignores_key: true } => registered.is_some(),
            _ => registered == Some(key),
        };
        if !may_act {
            return Err(CONFLICT);
        }
        match (self, state.held) {
            (Self::Register | Self::Replace { .. }, _) => _ = next.registrants.insert(host, other_key),
            (Self::Unregister { .. }, _) => _ = next.registrants.remove(&host),
            (Self::Acquire(kind), None) => next.held = Some((kind, host)),
            (Self::Acquire(kind), Some((held, _))) if kind == held && holds(state, &host) => {}
            (Self::Acquire(_), Some(_)) => return Err(CONFLICT),
            (Self::Release(_), _) if !holds(state, &host) => {}
            (Self::Release(kind), held) if kind == held.map(|(kind, _)| kind) => next.held = None,
            (Self::Release(_), _) => return Err(Status::INVALID_FIELD),
            (Self::Clear, _) => next.registrants.clear(),
            (Self::Preempt(kind), _) => preempt(&mut next, host, other_key, kind)?,
        }
        // A reservation goes with its holder, or with the last of them.
        next.held = next.held.and_then(|(kind, holder)| match next.registrants.contains_key(&holder) {
            true => Some((kind, holder)),
            false => next.registrants.keys().next().filter(|_| is_held_by_all(kind)).map(|other| (kind, *other)),
        });
        if !matches!(self, Self::Acquire(_) | Self::Release(_)) {
            next.generation = next.generation.wrapping_add(1);
        }
        Ok(next)
    }
}

fn preempt(
    state: &mut Reservations,
    host: HostId,
    victim_key: u64,
    kind: Option<ReservationKind>,
) -> Result<(), Status> {
    let takes_over = |(held, holder)| victim_key == if is_held_by_all(held) { 0 } else { state.registrants[&holder] };
    match state.held {
        Some(held) if takes_over(held) => {
            state.held = Some((kind.ok_or(Status::INVALID_FIELD)?, host));
            state.registrants.retain(|other, key| *other == host || *key != victim_key && !is_held_by_all(held.0));
        }
        Some(_) if victim_key == 0 => return Err(Status::INVALID_FIELD),
        _ if state.registrants.values().all(|key| *key != victim_key) => return Err(CONFLICT),
        _ => state.registrants.retain(|_, key| *key != victim_key),
    }
    Ok(())
}
