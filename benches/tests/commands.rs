//! The program as its users run it.

use serde_json::Value;
use std::process::{Command, Output};

const SMALL: &str =
    "--rows 5000 --dim 6 --batch 2000 --iters 2 --warmup 1 --nodes 2 --ranks-per-node 2";

fn run(arguments: &str) -> Output {
    Command::new(env!("CARGO_BIN_EXE_wholemem-bench"))
        .args(arguments.split(' '))
        .output()
        .unwrap()
}

/// The rows of the report of a run that must succeed.
fn report(arguments: &str) -> Vec<Value> {
    let output = run(&format!("{arguments} --json"));
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{stderr}");
    let stdout = String::from_utf8(output.stdout).unwrap();
    stdout
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

#[test]
fn each_layout_sends_fewer_rows_than_the_one_before() {
    for operation in [
        "gather --dtype bf16",
        "gather --ids graph",
        "scatter",
        "step --optimizer adam",
    ] {
        let arguments = format!("{operation} {SMALL} --layout plain,distributed,hierarchy");
        let mut crossing = Vec::new();
        for row in report(&arguments) {
            assert_eq!(row["verified"], true);
            assert_eq!(row["emulated_nodes"], true);
            crossing.push(row["rows_crossing_nodes"].as_u64().unwrap());
        }
        let [plain, distributed, hierarchy] = crossing[..] else {
            panic!("{operation}: {crossing:?}");
        };
        assert!(plain >= distributed, "{operation}: {crossing:?}");
        assert!(distributed > hierarchy, "{operation}: {crossing:?}");
    }
}

#[test]
fn a_pool_sends_the_bytes_of_the_cheaper_way() {
    let cases = "--layout distributed,hierarchy --bag 1,300 --encoding plain,int4 --mode mean";
    let mut fetches = Vec::new();
    for row in report(&format!("pool {SMALL} {cases}")) {
        assert_eq!(row["verified"], true);
        assert_eq!(row["bytes_over_cheaper_way"], 1.0);
        fetches.push(row["bytes_if_fetched"].as_u64() < row["bytes_if_pooled_at_owners"].as_u64());
    }
    assert_eq!(fetches, [true, false].repeat(4));
}

#[test]
fn encoded_rows_are_verified_and_cross_in_fewer_bytes() {
    for operation in ["gather", "scatter"] {
        let rows = report(&format!(
            "{operation} {SMALL} --encoding plain,fp8,int8,int4"
        ));
        let count = |row: &Value, field: &str| row[field].as_f64().unwrap();
        let row_bytes =
            |row| count(row, "bytes_crossing_nodes") / count(row, "rows_crossing_nodes");
        let row_bytes: Vec<f64> = rows.iter().map(|row| row_bytes(row).round()).collect();
        assert_eq!(row_bytes, [24.0, 16.0, 16.0, 16.0]);
    }
}

#[test]
fn edge_lists_read_alike_however_they_were_saved() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("edges.csv");
    let mut batches = Vec::new();
    for text in [
        "0,1\n1,2\n2,3\n",
        "\u{feff}Id 1,Id 2\r\n0,1\r\n1, 2\r\n\r\n2,3",
        "# A graph\n0\t1\n1 2\n2;3;\n",
    ] {
        std::fs::write(&path, text).unwrap();
        let rows = report(&format!("gather {SMALL} --ids graph:{}", path.display()));
        assert_eq!(rows[0]["rows"], 4, "{text:?}");
        assert_eq!(rows[0]["verified"], true, "{text:?}");
        batches.push(rows[0]["batch"].as_u64().unwrap());
    }
    assert_eq!(batches, [batches[0]; 3]);
}

#[test]
fn samples_are_verified_on_every_layout() {
    let small = "--nodes 2 --ranks-per-node 2 --rows 3000 --seeds 50 --iters 2 --warmup 1";
    for flags in ["--fan-out -1,3 --batches 3", "--replace", "--method labor"] {
        let rows = report(&format!(
            "sample {small} --layout distributed,hierarchy {flags}"
        ));
        assert!(rows.iter().all(|row| row["verified"] == true), "{flags}");
        assert_eq!(rows[0]["edges_per_batch"], rows[1]["edges_per_batch"]);
        let crossing = |row: &Value| row["bytes_crossing_nodes"].as_u64().unwrap();
        assert!(0 < crossing(&rows[1]) && crossing(&rows[1]) <= crossing(&rows[0]));
    }
}

#[test]
fn each_step_of_an_epoch_is_verified_and_sends_fewer_bytes() {
    let small = "--nodes 2 --ranks-per-node 2 --rows 20000 --dim 32 --seeds 20 --batches 10";
    let savings = "--window 4 --method labor --cache 0.2 --encoding fp8";
    for graph in ["replicated", "partitioned"] {
        let rows = report(&format!("epoch {small} {savings} --graph {graph}"));
        assert_eq!(rows.len(), 6);
        assert!(rows.iter().all(|row| row["verified"] == true), "{graph}");
        let crossing = |row: &Value| row["bytes_crossing_nodes"].as_u64().unwrap();
        assert!(
            rows.is_sorted_by(|a, b| crossing(a) > crossing(b)),
            "{graph}"
        );
        let samples_cross = rows[0]["sample_bytes_crossing_nodes"] != 0;
        assert_eq!(samples_cross, graph == "partitioned");
    }
}

#[test]
fn the_check_passes() {
    let checks = report("check --nodes 2 --ranks-per-node 2 --operations 200 --link-mib 1");
    assert!(checks.len() >= 9);
    assert!(checks.iter().all(|check| check["verified"] == true));
}

#[test]
fn the_model_follows_the_link() {
    let hierarchy_ms = |gbit: u32| {
        let flags = "--nodes 4 --rows 5000 --batch 2000 --work-ms 0";
        let rows = report(&format!("project {flags} --link-gbit {gbit}"));
        rows[2]["projected_ms"].as_f64().unwrap()
    };
    let speedup = hierarchy_ms(1) / hierarchy_ms(10);
    assert!((speedup - 10.0).abs() < 0.1);
}

#[test]
fn bad_flags_are_named() {
    for (arguments, words) in [
        ("gather --ids normal", "normal"),
        ("gather --ids graph:missing.csv", "missing.csv"),
        ("sample --edges missing.txt", "missing.txt"),
        ("sample --rows 99 --fan-out -2", "-1 for all"),
        ("gather --ids replay:nowhere", "rank0.npy"),
        ("gather --layout chunked --nodes 2", "chunked"),
        ("gather --rows 1099511627776 --dim 1048576", "bytes"),
    ] {
        let output = run(arguments);
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(1), "{arguments}: {stderr}");
        assert!(stderr.contains(words), "{arguments}: {stderr}");
    }
}
