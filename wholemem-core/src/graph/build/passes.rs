//! Passes over a rank's edges, a window at a time.

use super::deal;
use super::edges::{EdgeArrays, EdgeReader, Input};
use crate::Result;
use crate::backend::ops::graph::EdgeWindow;
use crate::backend::{Array, Queue};
use crate::base::{DType, Shards, windows};
use crate::group::{Collective, Group};
use crate::memory::Span;
use crate::storage::Staged;
use bytemuck::Pod;

/// The most edges that a rank holds at a time, beside its input.
pub(super) const WINDOW_EDGES: usize = 1 << 22;

/// Keeps copies of arrays in one queue's memory.
pub(super) struct Stage<'a> {
    group: &'a Group,
    queue: Queue,
    copies: Vec<Staged<'a>>,
}

impl<'a> Stage<'a> {
    pub fn new(group: &'a Group, queue: Queue) -> Self {
        Self {
            group,
            queue,
            copies: Vec::new(),
        }
    }

    /// The elements of `array` as `dtype`, until the stage is dropped. Null if it is absent.
    pub fn place<T: Pod>(&mut self, array: Option<Array<'a>>, dtype: DType) -> Result<Span<T>> {
        let Some(array) = array else {
            return Ok(Span::default());
        };
        let mover = self.group.queue();
        let pool = self.group.scratch();
        let (copy, placed) = Staged::for_input(pool, &mover, &self.queue, array, dtype)?;
        self.copies.extend(copy);
        Ok(placed.bytes.cast())
    }

    pub fn window(&mut self, arrays: EdgeArrays<'a>, first_id: u64) -> Result<EdgeWindow> {
        Ok(EdgeWindow {
            sources: self.place(Some(arrays.sources), DType::I64)?,
            targets: self.place(arrays.targets, DType::I64)?,
            ids: Span::default(),
            weights: self.place(arrays.weights, DType::F64)?,
            times: self.place(arrays.times, DType::I64)?,
            first_id,
        })
    }
}

/// A reader that is ready for its first read. Collective.
pub(super) fn start_reader<'a>(
    call: &Collective,
    input: &'a Input,
) -> Result<Box<dyn EdgeReader + 'a>> {
    let mut reader = input.source.reader();
    let steps = std::iter::from_fn(|| match reader.prepare() {
        Ok(more) => more.then_some(Ok(0)),
        Err(error) => Some(Err(error)),
    });
    call.run_steps("seeking", 0, steps)?;
    Ok(reader)
}

/// Brings edges to the rank that owns their targets.
pub(super) struct Delivery<'a> {
    pub call: &'a Collective<'a>,
    pub input: &'a Input<'a>,
    /// The id of this rank's first edge.
    pub first_id: u64,
    /// The edges of all ranks, without their reverses.
    pub given: u64,
    /// Who owns which target.
    pub owners: &'a Shards,
    /// In whose memory the edges are wanted.
    pub queue: Queue,
}

impl Delivery<'_> {
    /// Calls `work` with windows that hold each of this rank's edges once. They may hold other
    /// ranks' edges too. Collective.
    pub fn run(&self, activity: &str, work: impl Fn(EdgeWindow) -> Result<()>) -> Result<()> {
        let mut reader = start_reader(self.call, self.input)?;
        if self.input.is_part {
            self.run_dealing(&mut *reader, work)?;
        } else {
            let len = self.input.source.len();
            let steps = windows(len, WINDOW_EDGES).map(|edges| {
                let arrays = reader.read(edges.clone())?;
                for (arrays, first_id) in self.directions(arrays, edges.start) {
                    let mut stage = Stage::new(self.call.group(), self.queue);
                    work(stage.window(arrays, first_id)?)?;
                }
                Ok(16 * edges.len() as u64)
            });
            self.call.run_steps(activity, 16 * len as u64, steps)?;
        }
        self.call.try_all(|| self.queue.drain())
    }

    /// The edges that start at this rank's `first`, and their reverses if those are wanted. Each
    /// comes with its first id.
    fn directions<'w>(&self, arrays: EdgeArrays<'w>, first: usize) -> Vec<(EdgeArrays<'w>, u64)> {
        let first_id = self.first_id + first as u64;
        let mut directions = vec![(arrays, first_id)];
        if let Some(targets) = arrays.targets.filter(|_| self.input.undirected) {
            let reversed = EdgeArrays {
                sources: targets,
                targets: Some(arrays.sources),
                ..arrays
            };
            directions.push((reversed, self.given + first_id));
        }
        directions
    }

    fn run_dealing(
        &self,
        reader: &mut dyn EdgeReader,
        work: impl Fn(EdgeWindow) -> Result<()>,
    ) -> Result<()> {
        let call = self.call;
        let group = call.group();
        let source = &self.input.source;
        let fields = deal::Fields {
            weights: source.has_weights(),
            times: source.has_times(),
        };
        // The edges of all ranks may lead into one node.
        let mut own = windows(source.len(), WINDOW_EDGES / 2 / group.size());
        for _ in 0..call.maximum(own.clone().count() as u64)? {
            call.expect_agreement();
            call.deadline().check_interrupt()?;
            let mut parts = vec![Vec::new(); group.size()];
            if let Some(edges) = own.next() {
                let arrays = reader.read(edges.clone())?;
                for (arrays, first_id) in self.directions(arrays, edges.start) {
                    let mut stage = Stage::new(group, self.queue.host());
                    fields.pack(stage.window(arrays, first_id)?, self.owners, &mut parts);
                }
            }
            let received = fields.unpack(&call.all_to_all(parts)?);
            call.expect_agreement();
            let mut stage = Stage::new(group, self.queue);
            let mut window = stage.window(received.arrays(), 0)?;
            window.ids = stage.place(Some(received.ids()), DType::I64)?;
            work(window)?;
        }
        Ok(())
    }
}
