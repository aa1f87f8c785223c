//! Random operations against a plain array. Every rank draws all ranks' batches from one seed.

use crate::support::*;
use fastrand::Rng;
use std::time::Duration;
use wholemem_core::*;

pub const ON_EACH_RANK: crate::OnEachRank = crate::cases![
    random_tables_match_a_plain_array,
    the_highest_rank_wins_over_several_rounds
];
pub const WHOLE: crate::Whole = crate::cases![a_rank_that_is_slow_at_any_stage_changes_nothing];

struct Model {
    table: Table,
    optimizer: Option<Optimizer>,
    plain: Vec<f32>,
    random: Rng,
    longest: usize,
}

impl Model {
    fn new(group: &Group, (layout, location): (Layout, Location), seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let rows = [random.u64(1..4), random.u64(4..200), random.u64(200..5000)][random.usize(..3)];
        let dim = random.choice([1, 2, 3, 4, 7, 16, 33, 100]).unwrap();
        let dtype = random
            .choice([
                DType::F32,
                DType::F32,
                DType::F32,
                DType::F64,
                DType::I32,
                DType::I64,
            ])
            .unwrap();
        let mut cuts: Vec<u64> = (1..group.size())
            .map(|_| random.u64(..=rows))
            .chain([0, rows])
            .collect();
        cuts.sort_unstable();
        let partition = match random.u8(..3) {
            0 => Partition::Counts(cuts.windows(2).map(|pair| pair[1] - pair[0]).collect()),
            1 if layout != Layout::Continuous => Partition::RoundRobin(random.u64(1..9)),
            _ => Partition::Even,
        };
        let plain = ramp((rows * dim) as usize);
        let builder = TableBuilder::from_array(&[rows, dim], &plain)
            .dtype(dtype)
            .layout(layout)
            .location(location)
            .partition(partition);
        let cache = Cache::ratio(random.f64()).private(random.bool());
        let builder = match random.u8(..5) {
            0 => builder.cache(cache),
            1 => builder
                .cache(cache.hotness((0..rows).map(|_| random.u8(..9) as f32).collect::<Vec<_>>())),
            2 if layout == Layout::Distributed => builder.dedup(false),
            _ => builder,
        };
        let table = builder.build(group).unwrap();
        let optimizer = (dtype == DType::F32).then(|| Optimizer::new(&table, Method::Sgd).unwrap());
        Self {
            table,
            optimizer,
            plain,
            random,
            longest: 3000,
        }
    }

    /// Each rank's ids.
    fn draw(&mut self, padding: bool) -> Vec<Vec<i64>> {
        let (random, rows) = (&mut self.random, self.table.rows());
        let mut batch = || {
            let len = [
                0,
                random.usize(..10),
                random.usize(..200),
                random.usize(..self.longest),
            ][random.usize(..4)];
            let ids = if random.bool() {
                zipf(random.u64(..), rows, len)
            } else {
                (0..len).map(|_| random.u64(..rows) as i64).collect()
            };
            ids.into_iter()
                .map(|id| {
                    if padding && random.u8(..8) == 0 {
                        -1 - id
                    } else {
                        id
                    }
                })
                .collect()
        };
        (0..self.table.group().size()).map(|_| batch()).collect()
    }

    fn expected(&self, ids: &[i64]) -> Vec<f32> {
        let dim = self.table.dim();
        ids.iter()
            .flat_map(|&id| {
                (0..dim).map(move |column| {
                    if id < 0 {
                        0.0
                    } else {
                        self.plain[id as usize * dim + column]
                    }
                })
            })
            .collect()
    }

    fn gather(&mut self) {
        let (padding, how, group) = (
            self.random.bool(),
            self.random.u8(..4),
            self.table.group().clone(),
        );
        let (ids, options) = (
            self.draw(padding).swap_remove(group.rank()),
            Options::default().padding(padding),
        );
        let mut out = vec![-1f32; ids.len() * self.table.dim()];
        match how {
            0 => self.table.gather_with(&ids, &mut out, &options).unwrap(),
            1 => self
                .table
                .gather_with(
                    &ids.iter().map(|&id| id as i32).collect::<Vec<_>>(),
                    &mut out,
                    &options,
                )
                .unwrap(),
            _ => {
                let (ids, mut rows) = (
                    DeviceBuffer::from_slice(&group, &ids).unwrap(),
                    DeviceBuffer::from_slice(&group, &out).unwrap(),
                );
                if how == 2 {
                    self.table.gather_with(&ids, &mut rows, &options).unwrap();
                } else {
                    rows = self
                        .table
                        .prefetch_with(ids, rows, &options)
                        .unwrap()
                        .wait()
                        .unwrap();
                }
                out = rows.to_vec().unwrap();
            }
        }
        assert!(
            out == self.expected(&ids),
            "gather {how} from {:?}, {:?}",
            self.table,
            self.table.partition()
        );
    }

    fn write(&mut self) {
        let (padding, kind, on_device, group) = (
            self.random.bool(),
            self.random.u8(..4),
            self.random.bool(),
            self.table.group().clone(),
        );
        let (mut all, dim, mut seen, mut mine) = (
            self.draw(padding),
            self.table.dim(),
            std::collections::HashSet::new(),
            Vec::new(),
        );
        for (rank, ids) in all.iter_mut().enumerate() {
            ids.retain(|&id| kind != 1 || seen.insert(id));
            let values: Vec<f32> = (0..ids.len() * dim)
                .map(|_| self.random.i8(..) as f32)
                .collect();
            for (&id, row) in ids
                .iter()
                .zip(values.chunks(dim))
                .filter(|(id, _)| **id >= 0)
            {
                self.plain[id as usize * dim..]
                    .iter_mut()
                    .zip(row)
                    .for_each(|(old, new)| *old = if kind < 2 { *new } else { *old + new });
            }
            if rank == group.rank() {
                mine = values;
            }
        }
        let (ids, options) = (
            &all[group.rank()],
            Options::default().padding(padding).unique(kind == 1),
        );
        let buffers = on_device.then(|| {
            (
                DeviceBuffer::from_slice(&group, ids).unwrap(),
                DeviceBuffer::from_slice(&group, &mine).unwrap(),
            )
        });
        let (ids, values): (Array, Array) = buffers
            .as_ref()
            .map_or((ids.into(), (&mine).into()), |(ids, values)| {
                (ids.into(), values.into())
            });
        match (kind, &self.optimizer) {
            (0 | 1, _) => self.table.scatter_with(ids, values, &options),
            (2, Some(optimizer)) => optimizer.step_with(
                ids,
                &mine.iter().map(|x| -x).collect::<Vec<_>>(),
                &Step::new(1.0),
                &options,
            ),
            _ => self.table.scatter_add_with(ids, values, &options),
        }
        .unwrap();
    }

    fn edit(&mut self) {
        let (first, dim) = (self.random.u64(..self.table.rows()), self.table.dim());
        let (edit, rest) = (
            self.table.edit().unwrap(),
            &mut self.plain[first as usize * dim..],
        );
        rest.iter_mut().for_each(|x| *x = self.random.i8(..) as f32);
        edit.write_rows(first, &*rest).unwrap();
        edit.finish().unwrap();
    }

    fn run(&mut self, operations: usize) {
        for _ in 0..operations {
            match self.random.u8(..20) {
                0 => self.edit(),
                1..8 => self.write(),
                _ => self.gather(),
            }
        }
        assert!(
            read_all::<f32>(&self.table) == self.plain,
            "{:?}, {:?}",
            self.table,
            self.table.partition()
        );
    }
}

fn random_tables_match_a_plain_array(group: &Group) {
    let placements = placements(group);
    for seed in 0..if group.gpu().is_some() { 16 } else { 32 } {
        Model::new(
            group,
            placements[seed % placements.len()],
            (100 * group.size() + seed) as u64,
        )
        .run(20);
    }
}

fn the_highest_rank_wins_over_several_rounds(group: &Group) {
    for (layout, dedup) in [
        (Layout::Hierarchy, true),
        (Layout::Distributed, true),
        (Layout::Distributed, false),
    ] {
        let table = TableBuilder::new(&[4000], DType::F32)
            .layout(layout)
            .dedup(dedup)
            .build(group)
            .unwrap();
        // Higher ranks have fewer ids, and so reach each one in an earlier round.
        let ids: Vec<i64> = (0..4000).step_by(group.rank() + 1).collect();
        table
            .scatter(&ids, &vec![group.rank() as f32; ids.len()])
            .unwrap();
        let winner = |id: usize| {
            (0..group.size())
                .rfind(|rank| id.is_multiple_of(rank + 1))
                .unwrap() as f32
        };
        assert_eq!(
            read_all::<f32>(&table),
            (0..4000).map(winner).collect::<Vec<_>>()
        );
    }
}

fn a_rank_that_is_slow_at_any_stage_changes_nothing(device: Device) {
    for (seed, stage) in (0..).zip(crate::faults::STAGES) {
        let delays = on_ranks(device, "0011", |group| {
            let delays = std::rc::Rc::new(std::cell::Cell::new(0));
            let (count, slow) = (delays.clone(), group.rank() == seed as usize % 4);
            at_each_stage(move |name| {
                if slow && name == stage {
                    count.set(count.get() + 1);
                    std::thread::sleep(Duration::from_millis(1));
                }
            });
            for (offset, placement) in (0..).zip(placements(group)) {
                Model::new(group, placement, 10 * seed + offset).run(15);
            }
            delays.get()
        });
        assert!(delays.iter().sum::<u32>() > 0, "{stage} was never reached");
    }
}
