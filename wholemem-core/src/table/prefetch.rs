//! Gathers that run beside the caller's own work.

use super::Table;
use super::gather::Collective;
use crate::backend::array::zeroed;
use crate::backend::{Mark, Queue};
use crate::base::background::Background;
use crate::exchange::Gather;
use crate::group::Request;
use crate::{Array, ArrayMut, Element, Group, Options, Result};

/// A gather that is under way. It gives the rows as of the call that started it. Dropping it waits for it.
#[must_use = "call `wait` for the rows"]
pub struct Prefetch<O> {
    /// Dropped first, since it uses the arrays.
    flight: Flight,
    out: Box<O>,
    _ids: Box<dyn Send>,
}

struct Flight {
    end: Option<End>,
    group: Group,
}

enum End {
    Queued(Mark),
    OnThread(Background<Mark>),
}

impl Flight {
    fn land(&mut self, queue: &Queue) -> Result<()> {
        match self.end.take() {
            Some(End::Queued(mark)) => queue.follow(&mark),
            Some(End::OnThread(thread)) => queue.follow(&thread.join()?),
            None => Ok(()),
        }
    }
}

impl Drop for Flight {
    fn drop(&mut self) {
        _ = self.land(&self.group.queue().host());
    }
}

impl<O> Prefetch<O> {
    /// The rows. Work that is queued in the default stream from now on sees them.
    pub fn wait(self) -> Result<O> {
        self.wait_with(&Options::default())
    }

    /// As [`Prefetch::wait`], for the stream of `options`.
    pub fn wait_with(mut self, options: &Options) -> Result<O> {
        self.flight
            .land(&self.flight.group.queue_for(options))
            .map(|()| *self.out)
    }
}

impl Table {
    /// Starts a [`Table::gather`], and returns once its transfers are under way.
    pub fn prefetch<T: Element>(&self, ids: &[i64]) -> Result<Prefetch<Vec<T>>> {
        let out = zeroed(ids.len().saturating_mul(self.dim()))
            .map_err(|error| self.refuse_gather(error))?;
        self.prefetch_with(ids.to_vec(), out, &Options::default())
    }

    /// As [`Table::prefetch`], with arrays of the caller's, such as vectors or [`DeviceBuffer`](crate::DeviceBuffer)s.
    /// On a GPU it runs in a stream of its own, after the work so far in that of `options`; a host output
    /// there is complete on return.
    pub fn prefetch_with<I, O>(&self, ids: I, out: O, options: &Options) -> Result<Prefetch<O>>
    where
        I: Send + 'static,
        O: 'static,
        for<'a> &'a I: Into<Array<'a>>,
        for<'a> &'a mut O: Into<ArrayMut<'a>>,
    {
        let (ids, mut out) = (Box::new(ids), Box::new(out));
        // The boxes stay where they are until the flight has landed, and are leaked if it is.
        let arrays = [(&*ids).into(), (&mut *out).into().0]
            .map(|array| Array::over(array.bytes, array.dtype, array.gpu));
        let end = self.launch(arrays, options)?;
        Ok(Prefetch {
            flight: Flight {
                end,
                group: self.group.clone(),
            },
            out,
            _ids: ids,
        })
    }

    fn launch(&self, [ids, out]: [Array<'static>; 2], options: &Options) -> Result<Option<End>> {
        let (main, padding) = (self.group.queue_for(options), options.padding);
        if !out.is_in(&main) || self.group.0.comm.forked() {
            return self.gather_with(ids, ArrayMut(out), options).map(|()| None);
        }
        let queue = self.group.prefetch_queue(&main);
        queue.follow(&main.mark()?)?;
        if self.core.layout.is_one_sided() {
            let (table, store) = (self.clone(), self.hold_for_reading()?);
            let on_thread = queue.gpu().is_none() || store.files.is_some();
            let in_use = store.uses.begin_prefetch();
            let gather = move || {
                let _in_use = in_use;
                table.gather_one_sided(&store, &queue, ids, out, padding)?;
                queue.mark()
            };
            return Ok(Some(if on_thread {
                End::OnThread(Background::spawn(queue.deadline(), gather)?)
            } else {
                End::Queued(gather()?)
            }));
        }
        let mut turn = self.group.turn(&Request::Gather(vec![self.core.id]))?;
        let tables = std::slice::from_ref(self);
        let collective = Collective::prepare(&mut turn, tables, &queue, ids, &[out], options)?;
        let call = turn.begin(&collective.what)?;
        let gather = match collective.start(&call, &turn.lane, true) {
            Ok(Some(gather)) if !call.continues() => gather,
            started => {
                let finish = |gather: Gather| gather.finish(&mut turn.lane);
                let finished = started.and_then(|gather| gather.map_or(Ok(()), finish));
                let mark = call.finish(finished.and_then(|()| queue.mark()))?;
                drop(collective);
                if call.continues() {
                    Self::serve_gather(&mut turn, tables)?;
                }
                return Ok(Some(End::Queued(mark)));
            }
        };
        let mut lane = turn.into_lane();
        let stores = collective.stores;
        let in_use = stores[0].uses.begin_prefetch();
        let complete = Background::spawn(call.deadline().clone(), move || {
            let _held = (stores, in_use);
            call.finish(gather.finish(&mut lane).and_then(|()| queue.mark()))
        });
        complete
            .map(|thread| Some(End::OnThread(thread)))
            .inspect_err(|error| self.group.0.comm.poison(error))
    }
}
