//! The loop that `epoch` times: it feeds a rank with samples and their features.

use crate::graph::random_seeds;
use crate::values::{are_rows_in, hash};
use anyhow::{Context, Result};
use fastrand::Rng;
use std::mem::take;
use std::ops::Range;
use wholemem_core::{
    DeviceBuffer, Graph, Lookahead, Options, Sample, SampleMethod, Sampling, Seeds, Table,
};

#[derive(Clone, Copy)]
pub struct Setup<'a> {
    pub graph: &'a Graph,
    pub table: &'a Table,
    pub seeds: usize,
    pub fan_out: &'a [i64],
    pub method: SampleMethod,
    pub labor_span: usize,
    /// Without one, each batch is sampled and gathered at its turn.
    pub window: Option<usize>,
}

impl Setup<'_> {
    /// This rank's batches with these numbers, which are the same in every epoch. They take over
    /// the memory of `samples`.
    fn sample(&self, numbers: Range<usize>, mut samples: Vec<Sample>) -> Result<Vec<Sample>> {
        let group = self.table.group();
        let own_seed = |number: usize| hash((number * group.size() + group.rank()) as u64);
        let draw_seeds = |number| {
            let mut random = Rng::with_seed(own_seed(number));
            random_seeds(self.graph, self.seeds, &mut random)
        };
        let ids: Vec<Vec<i64>> = numbers.clone().map(draw_seeds).collect();
        let mut batches = Vec::new();
        for (number, ids) in numbers.zip(&ids) {
            batches.push(Seeds::from(ids).seed(match self.method {
                SampleMethod::Labor => (number / self.labor_span) as u64,
                _ => own_seed(number),
            }));
        }
        let sampling = Sampling::new(self.fan_out).method(self.method);
        self.graph
            .sample_into(&batches, &sampling, &mut samples, &self.options())?;
        Ok(samples)
    }

    /// For the work on coming batches.
    fn options(&self) -> Options {
        Options::default().ahead(self.window.is_some())
    }

    /// Collective calls stay on the caller's thread, and a GPU has a stream for this.
    fn samples_on_thread(&self) -> bool {
        self.graph.group().gpu().is_none() && !self.graph.needs_peers()
    }
}

pub struct Feed<'a> {
    setup: Setup<'a>,
    lookahead: Lookahead<Sample>,
    features: DeviceBuffer<f32>,
    /// Samples that have been used, the latest last. Their memory serves later ones.
    used: Vec<Sample>,
}

type Step<'a> = &'a mut dyn FnMut(Batch) -> Result<()>;

/// The latest batch.
pub struct Batch<'a> {
    table: &'a Table,
    sample: &'a Sample,
    features: &'a DeviceBuffer<f32>,
}

impl Batch<'_> {
    pub fn is_right(&self) -> Result<bool> {
        let ids = self.sample.nodes().to_vec()?;
        Ok(are_rows_in(self.table, &self.features.to_vec()?, &ids, 0))
    }
}

impl<'a> Feed<'a> {
    pub fn new(setup: Setup<'a>) -> Result<Self> {
        Ok(Self {
            lookahead: Lookahead::new(setup.table, |sample| sample.nodes().into()),
            features: DeviceBuffer::zeros(setup.table.group(), 0)?,
            used: Vec::new(),
            setup,
        })
    }

    /// Hands each batch of an epoch to `step`, once its features are complete. Gives the last.
    pub fn run(
        &mut self,
        batches: usize,
        mut step: impl FnMut(Batch) -> Result<()>,
    ) -> Result<Batch<'_>> {
        match self.setup.window {
            Some(window) => self.run_windows(batches, window, &mut step)?,
            None => self.run_batches(batches, &mut step)?,
        }
        self.latest()
    }

    fn run_batches(&mut self, batches: usize, step: Step) -> Result<()> {
        let table = self.setup.table;
        for number in 0..batches {
            let mut samples = self
                .setup
                .sample(number..number + 1, take(&mut self.used))?;
            let sample = samples.remove(0);
            self.features.reuse(sample.nodes().len() * table.dim())?;
            table.gather_into(sample.nodes(), &mut self.features)?;
            self.hand_over(sample, step)?;
        }
        Ok(())
    }

    /// While one window is used, the next is fetched and the one after it is sampled.
    fn run_windows(&mut self, batches: usize, window: usize, step: Step) -> Result<()> {
        let setup = self.setup;
        let numbers = |index: usize| batches.min(index * window)..batches.min((index + 1) * window);
        let sample = |index, used| match numbers(index) {
            numbers if numbers.is_empty() => Ok(Vec::new()),
            numbers => setup.sample(numbers, used),
        };
        let first = sample(0, take(&mut self.used))?;
        self.lookahead.push(first, &setup.options())?;
        let mut next = sample(1, Vec::new())?;
        for index in 0..batches.div_ceil(window) {
            self.lookahead.push(next, &setup.options())?;
            let used = take(&mut self.used);
            let count = numbers(index).len();
            next = if setup.samples_on_thread() {
                std::thread::scope(|scope| {
                    let sampling = scope.spawn(|| sample(index + 2, used));
                    self.pop(count, step)?;
                    sampling.join().ok().context("sampling panicked")?
                })?
            } else {
                self.pop(count, step)?;
                sample(index + 2, used)?
            };
        }
        Ok(())
    }

    fn pop(&mut self, count: usize, step: Step) -> Result<()> {
        for _ in 0..count {
            let next = self.lookahead.peek().context("no batch is queued")?;
            let len = next.nodes().len() * self.setup.table.dim();
            self.features.reuse(len)?;
            let popped = self
                .lookahead
                .pop_into(&mut self.features, &Options::default())?;
            self.hand_over(popped.context("no batch is queued")?, step)?;
        }
        Ok(())
    }

    fn hand_over(&mut self, sample: Sample, step: Step) -> Result<()> {
        self.used.push(sample);
        self.setup.table.group().drain(&Options::default())?;
        step(self.latest()?)
    }

    fn latest(&self) -> Result<Batch<'_>> {
        Ok(Batch {
            table: self.setup.table,
            sample: self.used.last().context("there was no batch")?,
            features: &self.features,
        })
    }

    /// The rows that must cross nodes in an epoch: for each window and island, the distinct ones
    /// that other nodes own. Collective.
    pub fn distinct_remote_rows(&mut self, batches: usize) -> Result<u64> {
        let table = self.setup.table;
        let group = table.group();
        let window = self.setup.window.unwrap_or(1);
        let is_own = |node: &&Vec<usize>| node.contains(&group.rank());
        let node = group.nodes().iter().find(is_own).context("no node")?;
        let mut count = 0;
        for first in (0..batches).step_by(window) {
            let mut bitmap = vec![0u8; table.rows().div_ceil(8) as usize];
            let numbers = first..batches.min(first + window);
            self.used = self.setup.sample(numbers, take(&mut self.used))?;
            for sample in &self.used {
                for id in sample.nodes().to_vec()? {
                    if !node.contains(&table.place(id as u64)?.rank) {
                        bitmap[id as usize / 8] |= 1 << (id % 8);
                    }
                }
            }
            let bitmaps = group.all_gather(&bitmap)?;
            for island in group.islands() {
                let union = |byte| {
                    island
                        .iter()
                        .fold(0, |bits, &rank| bits | bitmaps[rank][byte])
                };
                let ones = |byte: usize| u64::from(u8::count_ones(union(byte)));
                count += (0..bitmap.len()).map(ones).sum::<u64>();
            }
        }
        Ok(count)
    }
}
