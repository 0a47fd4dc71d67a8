from tests.evaluation.linear import labelled, record


def test_new_data_for_folds_is_not_blamed_for_giving_other_losses(store, meter):
    for seed in (1, 2):
        record(store, f"f{seed}", labelled(60, seed), epochs=2, seed=seed, validated_on=f"h{seed}")
    new = labelled(200, 3)
    assert store.compare("f*", data=new, strategies=["rie"]).notes == (
        "the runs were validated on different data, so checkpoints are chosen within each.",
    )
    assert "does not reproduce" in store.compare("f1", data=new, strategies=[]).notes[0]
