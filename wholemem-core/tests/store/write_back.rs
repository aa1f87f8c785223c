//! Write-back caches: a table with one holds the same bits as a table without.

use crate::optimizers::batch;
use crate::support::*;
use wholemem_core::*;

pub const ON_EACH_RANK: crate::OnEachRank = crate::cases![
    training_gives_the_bits_of_an_uncached_table,
    what_cannot_work_is_refused
];

const ROWS: u64 = 600;
const DIM: usize = 6;

fn builder(dtype: DType, layout: Layout) -> TableBuilder<'static> {
    TableBuilder::new(&[ROWS, DIM as u64], dtype)
        .layout(layout)
        .location(Location::Host)
}

/// The rows and the states, first as gathers give them and then as the shards hold them.
fn contents(optimizer: &Optimizer) -> Vec<Vec<u32>> {
    let states = optimizer.states().map(|(_, state)| state);
    let mut all = Vec::new();
    for table in [optimizer.table()].into_iter().chain(states) {
        let mut own = vec![0f32; table.local_rows() * table.dim()];
        let gathered = read_all::<f32>(table);
        table.read_local(0, &mut own).unwrap();
        for values in [gathered, own] {
            all.push(values.into_iter().map(f32::to_bits).collect());
        }
    }
    all
}

/// Steps, with a scatter and an edit among them.
fn train(table: &Table, method: Method) -> Vec<Vec<Vec<u32>>> {
    let group = table.group();
    table.fill_normal(1, 0.0, 1.0).unwrap();
    let optimizer = Optimizer::new(table, method).unwrap();
    let mut history = Vec::new();
    for turn in 0..24 {
        let (ids, rows) = batch(100 * turn + group.rank() as u64, ROWS, 90, DIM);
        let on_device = DeviceBuffer::from_slice(group, &ids).unwrap();
        let values = DeviceBuffer::from_slice(group, &rows).unwrap();
        let options = Options::default().deferred(turn % 3 > 0);
        let step = || optimizer.step_with(&on_device, &values, &Step::new(0.1), &options);
        match turn {
            9 => table.scatter_with(&on_device, &values, &options).unwrap(),
            10 => table.scatter_add(&ids, &rows).unwrap(),
            15 => {
                let edit = table.edit().unwrap();
                step().unwrap();
                edit.write_local(0, &rows[..DIM]).unwrap();
                edit.finish().unwrap();
            }
            _ => step().unwrap(),
        }
        table.synchronize().unwrap();
        if turn % 8 == 7 {
            history.push(contents(&optimizer));
        }
    }
    history
}

fn training_gives_the_bits_of_an_uncached_table(group: &Group) {
    let hotness: Vec<f32> = (0..ROWS).map(|row| (row * 7 % 11) as f32).collect();
    let cases = [
        (Method::Adam, DType::F32, Cache::ratio(0.1)),
        (Method::Adam, DType::F32, Cache::ratio(0.3).hotness(hotness)),
        (Method::RowwiseAdagrad, DType::BF16, Cache::ratio(0.02)),
        (Method::Sgd, DType::F16, Cache::ratio(1.0)),
    ];
    let layouts = [Layout::Hierarchy, Layout::Distributed].into_iter().cycle();
    for ((method, dtype, cache), layout) in cases.into_iter().zip(layouts) {
        let plain = builder(dtype, layout).build(group).unwrap();
        let cached = builder(dtype, layout).cache(cache.write_back(true));
        let cached = cached.build(group).unwrap();
        assert!(train(&cached, method) == train(&plain, method), "{method}");
        assert!(sum(group, cached.stats().unwrap().cache_hits) > 0);
    }
}

fn what_cannot_work_is_refused(group: &Group) {
    let cache = || Cache::ratio(0.5).write_back(true);
    let refusal = |builder: TableBuilder| builder.cache(cache()).build(group).unwrap_err();
    let one_sided = refusal(builder(DType::F32, Layout::Chunked));
    assert!(one_sided.to_string().contains("use the hierarchy layout"));
    let integers = refusal(builder(DType::I32, Layout::Auto));
    assert!(integers.to_string().contains("can be trained"));

    let table = builder(DType::F32, Layout::Auto).cache(cache());
    let table = table.build(group).unwrap();
    assert_eq!(table.layout(), Layout::Hierarchy);
    assert!(table.local().is_err());
    assert!(table.on(&group.duplicate().unwrap()).is_err());
    let edit = table.edit().unwrap();
    assert!(table.local().unwrap().is_writable());
    edit.finish().unwrap();
}
