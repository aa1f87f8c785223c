//! Optimizers against their formulas in f64.

use crate::support::*;
use std::collections::BTreeMap;
use wholemem_core::ErrorKind::*;
use wholemem_core::{Device, *};

pub const ON_EACH_RANK: crate::OnEachRank = crate::cases![
    every_method_follows_its_formula,
    small_updates_to_16_bits_add_up,
    bad_steps_are_refused
];
pub const WHOLE: crate::Whole = crate::cases![
    gradients_are_summed_before_the_one_update,
    the_same_input_gives_the_same_bits
];

pub fn batch(seed: u64, rows: u64, len: usize, dim: usize) -> (Vec<i64>, Vec<f32>) {
    let mut random = fastrand::Rng::with_seed(seed);
    (
        zipf(seed, rows, len),
        (0..len * dim).map(|_| random.f32() - 0.4).collect(),
    )
}

/// One element's weight, two states and count of steps.
fn formula(method: Method, [w, m, v, t]: [f64; 4], sum: f64) -> [f64; 4] {
    let (lr, decay, t) = (0.01, 0.1, t + 1.0);
    let (w, g) = if method == Method::AdamW {
        (w * (1.0 - lr * decay), sum)
    } else {
        (w, sum + decay * w)
    };
    let (m, v) = match method {
        Method::Adagrad => (m, v + g * g),
        Method::RmsProp => (m, 0.99 * v + 0.01 * g * g),
        _ => (0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g),
    };
    let step = match method {
        Method::Sgd => g,
        Method::Adagrad | Method::RmsProp => g / (v.sqrt() + 1e-8),
        _ => m / (1.0 - 0.9f64.powf(t)) / ((v / (1.0 - 0.999f64.powf(t))).sqrt() + 1e-8),
    };
    [w - lr * step, m, v, t]
}

fn every_method_follows_its_formula(group: &Group) {
    let methods = [
        Method::Sgd,
        Method::Adam,
        Method::AdamW,
        Method::Adagrad,
        Method::RmsProp,
    ];
    for (turn, (layout, location)) in placements(group).into_iter().cycle().take(10).enumerate() {
        let (method, dim) = (methods[turn % 5], [8, 5, 2][turn % 3]);
        let partition = if turn % 2 == 1 && layout != Layout::Continuous {
            Partition::RoundRobin(7)
        } else {
            Partition::Even
        };
        let table = TableBuilder::new(&[300, dim as u64], DType::F32)
            .layout(layout)
            .location(location)
            .partition(partition)
            .build(group)
            .unwrap();
        table.fill_normal(1, 0.0, 1.0).unwrap();
        let (optimizer, mut step) = (Optimizer::new(&table, method).unwrap(), Step::new(0.01));
        step.weight_decay = 0.1;
        let mut plain: Vec<[f64; 4]> = read_all(&table)
            .into_iter()
            .map(|w| [w, 0.0, 0.0, 0.0])
            .collect();
        // The last batch has a run of thousands.
        for (round, len) in [40, 0, 300, 20_000 / group.size()].into_iter().enumerate() {
            let (batches, mut sums): (Vec<_>, _) = (
                (0..group.size())
                    .map(|rank| batch((9 * round + rank) as u64, 300, len, dim))
                    .collect(),
                BTreeMap::new(),
            );
            for (ids, gradients) in &batches {
                gradients.iter().enumerate().for_each(|(i, &g)| {
                    *sums
                        .entry(ids[i / dim] as usize * dim + i % dim)
                        .or_default() += g as f64
                });
            }
            sums.into_iter()
                .for_each(|(element, sum)| plain[element] = formula(method, plain[element], sum));
            let (ids, gradients) = &batches[group.rank()];
            optimizer
                .step(
                    ids,
                    &DeviceBuffer::from_slice(group, gradients).unwrap(),
                    &step,
                )
                .unwrap();
        }
        let error = read_all::<f64>(&table)
            .iter()
            .zip(&plain)
            .map(|(got, expected)| (got - expected[0]).abs())
            .fold(0.0, f64::max);
        assert!(error < 2e-5, "{method} on {table:?} is off by {error}");
    }
}

fn small_updates_to_16_bits_add_up(group: &Group) {
    for dtype in [DType::BF16, DType::F16] {
        let table = TableBuilder::from_array(&[1, 1024], &[1f32; 1024])
            .dtype(dtype)
            .build(group)
            .unwrap();
        let (optimizer, count) = (
            Optimizer::new(&table, Method::Sgd).unwrap(),
            (group.rank() == 0) as usize,
        );
        let step = |gradient: f32, lr| {
            optimizer
                .step(
                    &[0][..count],
                    &[gradient; 1024][..1024 * count],
                    &Step::new(lr),
                )
                .unwrap()
        };
        step(0.5, 0.5);
        assert_eq!(read_all::<f32>(&table), [0.75; 1024]);
        (0..100).for_each(|_| step(1.0, 1e-4));
        let mean = read_all::<f32>(&table).iter().sum::<f32>() / 1024.0;
        assert!((mean - 0.74).abs() < 1e-3, "{dtype} reached {mean}");
    }
}

fn bad_steps_are_refused(group: &Group) {
    let table = |dtype| TableBuilder::new(&[4], dtype).build(group).unwrap();
    fails(
        Optimizer::new(&table(DType::I32), Method::Sgd),
        InvalidInput,
        &["int32"],
    );
    let optimizer = Optimizer::new(&table(DType::F32), Method::Adam).unwrap();
    fails(
        optimizer.step(&[0], &[1f32], &Step::new(f32::NAN)),
        InvalidInput,
        &["lr"],
    );
    fails(
        optimizer.step(&[0, 4], &[1f32; 2], &Step::new(0.1)),
        OutOfRange,
        &["id 4"],
    );
    if group.size() > 1 {
        fails(
            optimizer.step(&[0], &[1f32], &Step::new(0.5 + group.rank().min(1) as f32)),
            Mismatch,
            &["lr 0.5", "lr 1.5"],
        );
    }
    assert_eq!(
        read_all::<f32>(optimizer.states().last().unwrap().1),
        [1.0; 8]
    );
}

fn gradients_are_summed_before_the_one_update(device: Device) {
    for nodes in ["00", "01"] {
        on_ranks(device, nodes, |group| {
            for table in tables(group, || TableBuilder::from_array(&[5], &[1f32; 5])) {
                let gradients = [&[1f32, 2.0][..], &[4.0]][group.rank()];
                Optimizer::new(&table, Method::Sgd)
                    .unwrap()
                    .step(&vec![3; gradients.len()], gradients, &Step::new(0.1))
                    .unwrap();
                assert_eq!(
                    read_all::<f32>(&table),
                    [1.0, 1.0, 1.0, 1.0 - 0.1 * 7.0, 1.0]
                );
            }
        });
    }
}

fn the_same_input_gives_the_same_bits(device: Device) {
    let train = |nodes, steps| {
        on_ranks(device, nodes, |group| {
            let table = TableBuilder::new(&[500, 12], DType::F32)
                .layout(Layout::Hierarchy)
                .partition(Partition::RoundRobin(3))
                .build(group)
                .unwrap();
            table.fill_normal(7, 0.0, 1.0).unwrap();
            let optimizer = Optimizer::new(&table, Method::Adam).unwrap();
            for step in 0..steps {
                let (ids, gradients) = batch(10 * step + group.rank() as u64, 500, 9000, 12);
                optimizer.step(&ids, &gradients, &Step::new(0.1)).unwrap();
            }
            read_all::<f32>(&table)
        })
        .remove(0)
    };
    assert!(train("0011", 3) == train("0011", 3));
    let start = train("0", 0);
    assert!(
        start == train("012", 0)
            && (start.iter().map(|x| x * x).sum::<f32>() / 6000.0 - 1.0).abs() < 0.1
    );
}
