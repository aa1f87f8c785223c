//! What a group can serve for the working ranks of a join, by the number that all ranks know.

use super::{Collective, Group};
use crate::backend::ops::Fault;
use crate::{Error, ErrorKind, Result};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use std::any::Any;
use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use wholemem_comm::{Context, error};

/// Something that lives on every rank, such as a table or an optimizer.
pub(crate) trait JoinService: Any + Send + Sync {
    /// Makes the call of `request` on `group`, with no ids.
    fn serve(self: Arc<Self>, group: &Group, request: &Request) -> Result<()>;

    /// Waits for its work so far, as a barrier must.
    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    /// The error for a bad id or offset that a call on it has had.
    fn explain(&self, fault: Fault) -> Error {
        error!(OutOfRange, "{} is out of range", fault.value)
    }
}

/// A collective call without its arrays.
#[derive(Serialize, Deserialize)]
pub(crate) struct Request {
    pub(super) service: u64,
    arguments: Vec<u8>,
}

impl Request {
    /// `arguments` take 180 bytes at most.
    pub fn new(service: u64, arguments: &impl Serialize) -> Option<Self> {
        let arguments = postcard::to_stdvec(arguments).ok()?;
        Some(Self { service, arguments })
    }

    pub fn arguments<T: DeserializeOwned>(&self) -> Result<T> {
        postcard::from_bytes(&self.arguments).context(ErrorKind::Mismatch, "a request")
    }
}

#[derive(Default)]
pub(super) struct Services(Mutex<BTreeMap<u64, Weak<dyn JoinService>>>);

impl Services {
    pub fn all(&self) -> Vec<Arc<dyn JoinService>> {
        self.0.lock().values().filter_map(Weak::upgrade).collect()
    }
}

impl Group {
    /// Lets this group serve `service`, for as long as something else keeps it.
    pub(crate) fn register<S: JoinService>(&self, number: u64, service: &Arc<S>) {
        let service: Weak<S> = Arc::downgrade(service);
        let mut services = self.0.services.0.lock();
        services.retain(|_, other| other.strong_count() > 0);
        services.insert(number, service);
    }

    pub(crate) fn service(&self, number: u64) -> Result<Arc<dyn JoinService>> {
        let found = self
            .0
            .services
            .0
            .lock()
            .get(&number)
            .and_then(Weak::upgrade);
        found.ok_or_else(|| {
            error!(
                InvalidInput,
                "table, graph or optimizer {number} was dropped by a rank that has finished its \
                 join"
            )
        })
    }
}

impl Collective<'_> {
    /// A number above 0 that nothing else has, on this group or on any duplicate of it.
    pub fn new_number(&self) -> Result<u64> {
        // Duplicates have the same rank 0, so one count serves them all.
        let own = match self.group().rank() {
            0 => self.group().0.family.last_number.fetch_add(1, Relaxed) + 1,
            _ => 0,
        };
        self.maximum(own)
    }
}
