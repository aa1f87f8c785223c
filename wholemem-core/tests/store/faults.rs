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

fn impatient(device: Device, nodes: &str) -> Vec<Group> {
    // Kernels are compiled under the usual deadline.
    on_ranks(device, nodes, |group| {
        exercise(
            &TableBuilder::new(&[3000, 4], DType::F32)
                .build(group)
                .unwrap(),
            1,
        )
        .unwrap()
    });
    builder(device, nodes)
        .timeout(Duration::from_millis(1500))
        .threads(nodes.len())
        .unwrap()
}

/// Every row always holds the number of the last round, so a wrong row shows.
fn exercise(table: &Table, rounds: u64) -> Result<()> {
    let all: Vec<i64> = (0..3000).collect();
    (1..=rounds).try_for_each(|round| {
        table.scatter(&all, &vec![round as f32; 12_000])?;
        let rows = table
            .prefetch::<f32>(&zipf(round, 3000, 2000))?
            .wait()?
            .into_iter()
            .chain(table.gather(&all)?);
        assert!(rows.into_iter().all(|x| x == round as f32), "a wrong row");
        Ok(())
    })
}

fn a_fault_at_any_stage_reaches_every_survivor(device: Device) {
    let fault = |seed: u64| {
        let mut random = fastrand::Rng::with_seed(seed);
        let nodes = random
            .choice(["0011", "0011", "01210", "012", "000"])
            .unwrap();
        let (victim, countdown, stalls) = (
            random.usize(..nodes.len()),
            random.u32(..80),
            random.u8(..10) == 0,
        );
        on_threads(impatient(device, nodes), |group| {
            let table = TableBuilder::new(&[3000, 4], DType::F32)
                .layout(Layout::Hierarchy)
                .build(group)
                .unwrap();
            if group.rank() == victim {
                let mut left = countdown + 1;
                at_each_stage(move |stage| {
                    left = left.wrapping_sub(STAGES.contains(&stage) as u32);
                    match left {
                        0 if stalls => {
                            (std::thread::sleep(Duration::from_secs(3)), left = u32::MAX).1
                        }
                        0 => resume_unwind(Box::new("injected")),
                        _ => {}
                    }
                });
                let outcome = catch_unwind(AssertUnwindSafe(|| exercise(&table, 1000)));
                return assert!(outcome.map_or_else(
                    |panic| panic.downcast_ref() == Some(&"injected"),
                    |outcome| outcome.is_err()
                ));
            }
            let error = exercise(&table, 1000).unwrap_err();
            assert!(
                matches!(error.kind(), PeerLost | Timeout) && error.to_string().contains("table"),
                "seed {seed}: {error}"
            );
            if !stalls
                && nodes.as_bytes()[victim] == nodes.as_bytes()[group.rank()]
                && nodes.len() == 3
            {
                assert_eq!(error.rank(), Some(victim), "seed {seed}: {error}");
            }
            fails(group.barrier(), Poisoned, &["earlier failure"]);
        });
    };
    // Most of a fault is waiting, so several run at once.
    let (lanes, count) = if device == Device::Cpu {
        (4, 200)
    } else {
        (2, 20)
    };
    std::thread::scope(|scope| {
        (0..lanes).for_each(|lane| {
            _ = scope.spawn(move || (lane..count).step_by(lanes as usize).for_each(fault))
        })
    });
}

fn an_absent_rank_is_named(device: Device) {
    let gate = std::sync::Barrier::new(4);
    on_threads(impatient(device, "0011"), |group| {
        let table = TableBuilder::new(&[3000, 4], DType::F32)
            .build(group)
            .unwrap();
        table.gather::<f32>(&[1]).unwrap();
        let (start, second) = (
            Instant::now(),
            (group.rank() != 3).then(|| table.gather::<f32>(&[1])),
        );
        gate.wait();
        if let Some(outcome) = second {
            assert!(
                start.elapsed() < Duration::from_secs(30)
                    && outcome.as_ref().unwrap_err().rank() == Some(3),
                "{outcome:?}"
            );
            fails(
                outcome,
                Timeout,
                &["gather from table", "rank 3", "last calls"],
            );
        }
    });
}

fn ranks_that_disagree_see_both_sides(device: Device) {
    for nodes in ["00", "01", "0011"] {
        on_ranks(device, nodes, |group| {
            let odd = group.rank() == group.size() - 1;
            let build = |rows, dtype| {
                TableBuilder::new(&[rows], dtype)
                    .layout(Layout::Hierarchy)
                    .build(group)
            };
            fails(
                build(if odd { 8 } else { 9 }, DType::F32),
                Mismatch,
                &["8 float32", "9 float32"],
            );
            fails(
                build(9, if odd { DType::I32 } else { DType::F32 }),
                Mismatch,
                &["int32", "float32"],
            );
            let tables = [5, 6].map(|rows| build(rows, DType::F32).unwrap());
            fails(
                tables[odd as usize].gather::<f32>(&[0]),
                Mismatch,
                &["5 float32", "6 float32"],
            );
            fails(
                if odd {
                    tables[0].scatter(&[0], &[1f32])
                } else {
                    tables[0].gather::<f32>(&[0]).map(drop)
                },
                Mismatch,
                &["scatter", "gather"],
            );
            fails(
                if odd {
                    group.barrier()
                } else {
                    tables[0].scatter_add(&[0], &[1f32])
                },
                Mismatch,
                &["barrier", "scatter-add"],
            );
            assert_eq!(read_all::<f32>(&tables[0]), [0.0; 5]);
        });
    }
}

fn a_join_lets_ranks_run_out_of_batches(device: Device) {
    for nodes in ["0000", "0011"] {
        on_ranks(device, nodes, |group| {
            for table in tables(group, || {
                TableBuilder::new(&[8], DType::F32).cache(Cache::ratio(0.5).hotness(ramp(8)))
            }) {
                let (optimizer, join) = (
                    Optimizer::new(&table, Method::Sgd).unwrap(),
                    group.join().unwrap(),
                );
                for batch in 0..[2, 2, 2, 1][group.rank()] {
                    assert_eq!(
                        table.prefetch::<f32>(&[7]).unwrap().wait().unwrap(),
                        [-4.0 * batch as f32]
                    );
                    optimizer
                        .step(&[7], &[1f32], &Step::new(1.0))
                        .and_then(|()| table.scatter_add(&[0], &[1f32]))
                        .and_then(|()| group.barrier())
                        .unwrap();
                }
                join.finish().unwrap();
                assert_eq!(table.gather::<f32>(&[0, 7]).unwrap(), [7.0, -7.0]);
            }
        });
    }
}
