//! The loop that `epoch` times: it feeds a rank with samples and their features.

use crate::graph::random_seeds;
use crate::values::{are_rows_in, hash};
use anyhow::{Context, Result};
use fastrand::Rng;
use std::ops::Range;
use wholemem_core::{
    DeviceBuffer, Graph, Lookahead, Options, Sample, SampleMethod, Sampling, Seeds, Table,
};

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

pub struct Feed<'a> {
    setup: Setup<'a>,
    lookahead: Lookahead<Sample>,
    features: DeviceBuffer<f32>,
    /// Samples that have been used, the latest last. Their memory serves later ones.
    used: Vec<Sample>,
}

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

    /// This rank's batches with these numbers, which are the same in every epoch.
    fn sample(&mut self, numbers: Range<usize>, options: &Options) -> Result<Vec<Sample>> {
        let setup = &self.setup;
        let group = setup.table.group();
        let own_seed = |number: usize| hash((number * group.size() + group.rank()) as u64);
        let draw_seeds = |number| {
            let mut random = Rng::with_seed(own_seed(number));
            random_seeds(setup.graph, setup.seeds, &mut random)
        };
        let ids: Vec<Vec<i64>> = numbers.clone().map(draw_seeds).collect();
        let mut batches = Vec::new();
        for (number, ids) in numbers.zip(&ids) {
            batches.push(Seeds::from(ids).seed(match setup.method {
                SampleMethod::Labor => (number / setup.labor_span) as u64,
                _ => own_seed(number),
            }));
        }
        let mut samples = std::mem::take(&mut self.used);
        let sampling = Sampling::new(setup.fan_out).method(setup.method);
        setup
            .graph
            .sample_into(&batches, &sampling, &mut samples, options)?;
        Ok(samples)
    }

    /// Pushes the window that begins with the batch `first`, if the epoch has that.
    fn push(&mut self, first: usize, window: usize, batches: usize) -> Result<()> {
        if first >= batches {
            return Ok(());
        }
        let ahead = Options::default().ahead(true);
        let samples = self.sample(first..batches.min(first + window), &ahead)?;
        Ok(self.lookahead.push(samples, &ahead)?)
    }

    fn take(&mut self, number: usize, batches: usize) -> Result<Sample> {
        let options = Options::default();
        let table = self.setup.table;
        let Some(window) = self.setup.window else {
            let sample = self.sample(number..number + 1, &options)?.remove(0);
            self.features.reuse(sample.nodes().len() * table.dim())?;
            table.gather_into(sample.nodes(), &mut self.features)?;
            return Ok(sample);
        };
        if number == 0 {
            self.push(0, window, batches)?;
        }
        if number.is_multiple_of(window) {
            self.push(number + window, window, batches)?;
        }
        let next = self.lookahead.peek().context("no batch is queued")?;
        self.features.reuse(next.nodes().len() * table.dim())?;
        let popped = self.lookahead.pop_into(&mut self.features, &options)?;
        popped.context("no batch is queued")
    }

    /// Hands each batch of an epoch to `step`, once its features are complete. Gives the last.
    pub fn run(
        &mut self,
        batches: usize,
        mut step: impl FnMut(Batch) -> Result<()>,
    ) -> Result<Batch<'_>> {
        for number in 0..batches {
            let sample = self.take(number, batches)?;
            self.used.push(sample);
            self.setup.table.group().drain(&Options::default())?;
            step(self.latest()?)?;
        }
        self.latest()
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
            self.used = self.sample(first..batches.min(first + window), &Options::default())?;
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
