//! Ranks that fail, stall or disagree. The Python tests kill and stop real processes.

use crate::support::*;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::{Duration, Instant};
use wholemem_core::ErrorKind::*;
use wholemem_core::{Device, *};

pub const WHOLE: crate::Whole = crate::cases![
    a_fault_at_any_stage_reaches_every_survivor,
    an_absent_rank_is_named,
    ranks_that_disagree_see_both_sides,
    a_join_lets_ranks_run_out_of_batches,
];

pub const STAGES: [&str; 13] = [
    "locate", "dedup", "post", "relay", "agree", "fetch", "land", "fence", "fill", "merge", "emit",
    "deliver", "apply",
];

fn new_table(group: &Group, layout: Layout) -> Table {
    let builder = TableBuilder::new(&[3000, 4], DType::F32);
    builder.layout(layout).build(group).unwrap()
}

fn impatient(device: Device, nodes: &str) -> Vec<Group> {
    // Kernels are compiled under the usual deadline.
    on_ranks(device, nodes, |group| {
        exercise(&new_table(group, Layout::Auto), 1).unwrap()
    });
    let builder = builder(device, nodes).timeout(Duration::from_millis(1500));
    builder.threads(nodes.len()).unwrap()
}

/// Every row always holds the number of the last round, so a wrong row shows.
fn exercise(table: &Table, rounds: u64) -> Result<()> {
    let all: Vec<i64> = (0..3000).collect();
    for round in 1..=rounds {
        table.scatter(&all, &vec![round as f32; 12_000])?;
        let mut rows = table.prefetch::<f32>(&zipf(round, 3000, 2000))?.wait()?;
        rows.extend(table.gather::<f32>(&all)?);
        // Large bags are pooled at their owners, and single ids are fetched.
        let size = [1000, 1][round as usize % 2];
        rows.extend(table.pool::<f32>(Bags::of_size(&all, size), Pooling::Max)?);
        assert!(
            rows.iter().all(|&value| value == round as f32),
            "a wrong row"
        );
    }
    Ok(())
}

/// One rank panics or stalls, at one of its stages.
struct Fault {
    seed: u64,
    nodes: &'static str,
    victim: usize,
    stages_before: u32,
    stalls: bool,
}

impl Fault {
    fn draw(seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let nodes = random
            .choice(["0011", "0011", "01210", "012", "000"])
            .unwrap();
        Self {
            seed,
            nodes,
            victim: random.usize(..nodes.len()),
            stages_before: random.u32(..80),
            stalls: random.u8(..10) == 0,
        }
    }

    fn run(&self, device: Device) {
        on_threads(impatient(device, self.nodes), |group| {
            let table = new_table(group, Layout::Hierarchy);
            if group.rank() == self.victim {
                self.suffer(&table);
            } else {
                self.survive(&table);
            }
        });
    }

    fn suffer(&self, table: &Table) {
        let Self {
            stages_before,
            stalls,
            ..
        } = *self;
        let mut passed = 0;
        at_each_stage(move |stage| {
            if !STAGES.contains(&stage) {
                return;
            }
            passed += 1;
            if passed != stages_before + 1 {
                return;
            }
            if !stalls {
                resume_unwind(Box::new("injected"));
            }
            std::thread::sleep(Duration::from_secs(3));
        });
        match catch_unwind(AssertUnwindSafe(|| exercise(table, 1000))) {
            Ok(outcome) => assert!(outcome.is_err()),
            Err(panic) => assert_eq!(panic.downcast_ref(), Some(&"injected")),
        }
    }

    fn survive(&self, table: &Table) {
        let seed = self.seed;
        let error = exercise(table, 1000).unwrap_err();
        assert!(
            matches!(error.kind(), PeerLost | Timeout),
            "seed {seed}: {error}"
        );
        assert!(error.to_string().contains("table"), "seed {seed}: {error}");
        if !self.stalls && self.nodes == "000" {
            assert_eq!(error.rank(), Some(self.victim), "seed {seed}: {error}");
        }
        fails(table.group().barrier(), Poisoned, &["earlier failure"]);
    }
}

fn a_fault_at_any_stage_reaches_every_survivor(device: Device) {
    // Most of a fault is waiting, so several run at once.
    let at_once = if device == Device::Cpu { 4 } else { 2 };
    let faults = if device == Device::Cpu { 200 } else { 20 };
    std::thread::scope(|scope| {
        for first in 0..at_once {
            scope.spawn(move || {
                for seed in (first..faults).step_by(at_once as usize) {
                    Fault::draw(seed).run(device);
                }
            });
        }
    });
}

fn an_absent_rank_is_named(device: Device) {
    let all_done = std::sync::Barrier::new(4);
    on_threads(impatient(device, "0011"), |group| {
        let table = new_table(group, Layout::Auto);
        table.gather::<f32>(&[1]).unwrap();
        if group.rank() == 3 {
            all_done.wait();
            return;
        }
        let start = Instant::now();
        let outcome = table.gather::<f32>(&[1]);
        all_done.wait();
        assert!(start.elapsed() < Duration::from_secs(30));
        assert_eq!(outcome.as_ref().unwrap_err().rank(), Some(3), "{outcome:?}");
        fails(
            outcome,
            Timeout,
            &["gather from table", "rank 3", "last calls"],
        );
    });
}

fn ranks_that_disagree_see_both_sides(device: Device) {
    for nodes in ["00", "01", "0011"] {
        on_ranks(device, nodes, |group| {
            let odd = group.rank() == group.size() - 1;
            let build = |rows, dtype| {
                let builder = TableBuilder::new(&[rows], dtype);
                builder.layout(Layout::Hierarchy).build(group)
            };
            let rows = if odd { 8 } else { 9 };
            fails(
                build(rows, DType::F32),
                Mismatch,
                &["8 float32", "9 float32"],
            );
            let dtype = if odd { DType::I32 } else { DType::F32 };
            fails(build(9, dtype), Mismatch, &["int32", "float32"]);

            let first = build(5, DType::F32).unwrap();
            let second = build(6, DType::F32).unwrap();
            let table = if odd { &second } else { &first };
            fails(
                table.gather::<f32>(&[0]),
                Mismatch,
                &["5 float32", "6 float32"],
            );
            let words = ["scatter", "gather"];
            let other_words = ["barrier", "scatter-add"];
            if odd {
                fails(first.scatter(&[0], &[1f32]), Mismatch, &words);
                fails(group.barrier(), Mismatch, &other_words);
            } else {
                fails(first.gather::<f32>(&[0]), Mismatch, &words);
                fails(first.scatter_add(&[0], &[1f32]), Mismatch, &other_words);
            }
            assert_eq!(read_all::<f32>(&first), [0.0; 5]);
        });
    }
}

fn a_join_lets_ranks_run_out_of_batches(device: Device) {
    for nodes in ["0000", "0011"] {
        on_ranks(device, nodes, |group| {
            let cache = || Cache::ratio(0.5).hotness(ramp(8));
            for table in tables(group, move || {
                TableBuilder::new(&[8], DType::F32).cache(cache())
            }) {
                let optimizer = Optimizer::new(&table, Method::Sgd).unwrap();
                let join = group.join().unwrap();
                for batch in 0..[2, 2, 2, 1][group.rank()] {
                    let row = table.prefetch::<f32>(&[7]).unwrap().wait().unwrap();
                    assert_eq!(row, [-4.0 * batch as f32]);
                    optimizer.step(&[7], &[1f32], &Step::new(1.0)).unwrap();
                    table.scatter_add(&[0], &[1f32]).unwrap();
                    group.barrier().unwrap();
                }
                join.finish().unwrap();
                assert_eq!(table.gather::<f32>(&[0, 7]).unwrap(), [7.0, -7.0]);
            }
        });
    }
}
