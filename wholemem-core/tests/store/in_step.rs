//! After any error, all ranks are past the same call. `model` tries that at random.

use crate::support::*;
use std::sync::Barrier;
use wholemem_core::ErrorKind::*;
use wholemem_core::{Device, *};

pub const WHOLE: crate::Whole = crate::cases![
    a_rank_that_leaves_a_block_does_not_wait_for_peers_that_wait_for_it,
    blocks_inside_blocks_end_in_any_order,
    a_rank_that_leaves_a_block_and_then_the_group_is_named,
    finished_ranks_keep_serving_after_an_error,
    a_bad_id_among_mixed_tables_fails_everywhere,
    tables_of_duplicate_groups_are_told_apart,
    a_checkpoint_that_is_wrong_on_one_rank_fails_on_all,
    the_working_rank_with_the_most_steps_sets_the_rate,
    racing_one_sided_writes_harm_no_other_row,
];

fn ramp_table(group: &Group, layout: Layout, scale: f32) -> Table {
    let rows: Vec<f32> = ramp(8).iter().map(|value| value * scale).collect();
    let builder = TableBuilder::from_array(&[8], &rows);
    builder
        .layout(layout)
        .location(Location::Host)
        .build(group)
        .unwrap()
}

/// Each rank adds its own number to a row of its own, so calls that pair off by one show.
#[track_caller]
fn check_in_step(table: &Table) {
    let rank = table.group().rank();
    for round in 0..3 {
        let value = (10 * round + rank) as f32;
        table.scatter(&[rank as i64], &[value]).unwrap();
        let ids: Vec<i64> = (0..table.group().size() as i64).collect();
        let expected: Vec<f32> = ids
            .iter()
            .map(|&id| (10 * round as i64 + id) as f32)
            .collect();
        assert_eq!(table.gather::<f32>(&ids).unwrap(), expected);
    }
}

fn a_rank_that_leaves_a_block_does_not_wait_for_peers_that_wait_for_it(device: Device) {
    let other_library = Barrier::new(2);
    on_ranks(device, "01", |group| {
        let table = ramp_table(group, Layout::Hierarchy, 1.0);
        let join = group.join().unwrap();
        if group.rank() == 1 {
            drop(join);
            other_library.wait();
        } else {
            other_library.wait();
            let error = table.gather::<f32>(&[7]).unwrap_err();
            assert_eq!(error.rank(), Some(1));
            fails::<()>(
                Err(error),
                Mismatch,
                &["gather", "rank 1 has left the join"],
            );
            drop(join);
        }
        check_in_step(&table);
    });
}

fn blocks_inside_blocks_end_in_any_order(device: Device) {
    on_ranks(device, "001", |group| {
        let table = ramp_table(group, Layout::Hierarchy, 1.0);
        let join = group.join().unwrap();
        let edit = table.edit().unwrap();
        match group.rank() {
            0 => drop((edit, join)),
            1 => drop((join, edit)),
            _ => {
                fails(edit.finish(), Mismatch, &["has left the"]);
                fails(table.gather::<f32>(&[0]), Mismatch, &["has left the"]);
                fails(join.finish(), Mismatch, &["has left the"]);
            }
        }
        check_in_step(&table);
    });
}

fn a_rank_that_leaves_a_block_and_then_the_group_is_named(device: Device) {
    let has_left = Barrier::new(2);
    on_ranks(device, "00", |group| {
        let edit = ramp_table(group, Layout::Hierarchy, 1.0).edit().unwrap();
        if group.rank() == 1 {
            drop(edit);
            group.leave();
            has_left.wait();
            return;
        }
        has_left.wait();
        assert_eq!(edit.finish().unwrap_err().rank(), Some(1));
        fails(group.barrier(), Poisoned, &["rank 1"]);
    });
}

fn finished_ranks_keep_serving_after_an_error(device: Device) {
    on_ranks(device, "0011", |group| {
        let table = ramp_table(group, Layout::Hierarchy, 1.0);
        let mut spare = Some(ramp_table(group, Layout::Hierarchy, 2.0));
        let join = group.join().unwrap();
        if group.rank() == 2 {
            fails(table.gather::<f32>(&[8]), OutOfRange, &["id 8"]);
            fails(
                table.fill_normal(0, 0.0, 1.0),
                Unsupported,
                &["serves only"],
            );
            fails(
                spare.unwrap().gather::<f32>(&[0]),
                InvalidInput,
                &["was dropped"],
            );
            assert_eq!(table.gather::<f32>(&[0, 7]).unwrap(), [0.0, 7.0]);
        } else {
            drop(spare.take());
        }
        join.finish().unwrap();
        check_in_step(&table);
    });
}

fn a_bad_id_among_mixed_tables_fails_everywhere(device: Device) {
    on_ranks(device, "000", |group| {
        let twin = group.duplicate().unwrap();
        let mapped = ramp_table(group, Layout::Chunked, 1.0);
        let hierarchy = ramp_table(group, Layout::Hierarchy, 2.0);
        let distributed = ramp_table(group, Layout::Distributed, 3.0);
        let on_twin = ramp_table(&twin, Layout::Distributed, 4.0);
        let gather = |id: i64| {
            let mut outs = vec![vec![0f32]; 4];
            let tables = [&mapped, &hierarchy, &on_twin, &distributed];
            let targets = tables.into_iter().zip(outs.iter_mut().map(ArrayMut::from));
            Table::gather_many(&[id], targets.collect(), &Options::default())?;
            Ok(outs.concat())
        };
        fails(
            gather(if group.rank() == 1 { 8 } else { 1 }),
            OutOfRange,
            &["id 8"],
        );
        assert_eq!(gather(1).unwrap(), [1.0, 2.0, 4.0, 3.0]);
    });
}

fn tables_of_duplicate_groups_are_told_apart(device: Device) {
    on_ranks(device, "01", |group| {
        let twin = group.duplicate().unwrap();
        // However a group numbers its calls, some of these pairs are made at the same count.
        let mut tables = Vec::new();
        for index in 0..12 {
            let home = if index % 2 == 0 { group } else { &twin };
            let table = ramp_table(home, Layout::Distributed, index as f32);
            tables.push(table.on(&twin).unwrap());
            if index % 4 == 1 {
                twin.barrier().unwrap();
            }
        }
        let join = twin.join().unwrap();
        if group.rank() == 0 {
            for (index, table) in tables.iter().enumerate() {
                assert_eq!(table.gather::<f32>(&[7]).unwrap(), [7.0 * index as f32]);
            }
        }
        join.finish().unwrap();
        let names = tables.iter().map(|table| format!("{table:?}"));
        assert_eq!(
            std::collections::HashSet::<String>::from_iter(names).len(),
            12
        );
    });
}

fn a_checkpoint_that_is_wrong_on_one_rank_fails_on_all(device: Device) {
    on_ranks(device, "01", |group| {
        let table = ramp_table(group, Layout::Hierarchy, 1.0);
        in_folder(group, |folder| {
            let mut checkpoint = Checkpoint::default().table("first", &table);
            if group.rank() == 1 {
                checkpoint = checkpoint.table("second", &table);
            }
            fails(checkpoint.save(folder), InvalidInput, &["twice"]);
        });
        check_in_step(&table);
    });
}

fn the_working_rank_with_the_most_steps_sets_the_rate(device: Device) {
    on_ranks(device, "001", |group| {
        let table = ramp_table(group, Layout::Hierarchy, 0.0);
        let optimizer = Optimizer::new(&table, Method::Sgd).unwrap();
        let rate = Step::new(group.rank() as f32);
        for (steps, id) in [([5, 0, 2], 0), ([0, 1, 1], 7)] {
            let join = group.join().unwrap();
            for _ in 0..steps[group.rank()] {
                optimizer.step(&[id], &[1f32], &rate).unwrap();
            }
            join.finish().unwrap();
        }
        assert_eq!(table.gather::<f32>(&[7]).unwrap(), [-4.0]);
    });
}

fn racing_one_sided_writes_harm_no_other_row(device: Device) {
    const DIM: usize = 100;
    const ROUNDS: usize = 300;
    on_ranks(device, "000", |group| {
        let builder = TableBuilder::new(&[4, DIM as u64], DType::F32).layout(Layout::Chunked);
        let table = builder.build(group).unwrap();
        let one_sided = Options::default().one_sided(true);
        let shared_row = 3;
        let ids = [shared_row, group.rank() as i64];
        for _ in 0..ROUNDS {
            table
                .scatter_add_with(&ids, &[1f32; 2 * DIM], &one_sided)
                .unwrap();
            table.gather::<f64>(&[shared_row]).unwrap();
        }
        group.barrier().unwrap();
        assert_eq!(
            table.gather::<f32>(&[0, 1, 2]).unwrap(),
            [ROUNDS as f32; 3 * DIM]
        );
    });
}
