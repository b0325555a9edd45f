"""Which tests `make test` leaves out. conftest.py gives each of them the mark `slow`.

An entry is a folder, a file or one test function. A test that no entry names is quick.
"""

SLOW = """
notebooks
tests/capacity/test_acquiring.py::test_creates_burst_and_then_stay_under_googles_rate_limit
tests/capacity/test_notice.py
tests/capacity/test_quotas.py::test_a_create_goes_on_while_the_quotas_have_not_answered
tests/capacity/test_quotas.py::test_a_pattern_goes_by_the_record_and_listed_zones_keep_their_order
tests/capacity/test_quotas.py::test_two_creates_of_one_name_agree_although_they_see_different_quotas
tests/capacity/test_same_experiment.py::test_edits_and_new_releases_do_not_reach_a_replacement
tests/capacity/test_same_experiment.py::test_the_copy_is_removed_after_a_kill
tests/capacity/test_searches.py::test_a_fork_that_waits_for_its_parents_failover_makes_no_second_tpu
tests/capacity/test_shared_ttl.py
tests/capacity/test_slow_networks.py
tests/capacity/test_supervising.py
tests/capacity/test_timeouts.py
tests/compute/test_disks.py::test_an_emulated_host_mounts_nothing_and_says_so
tests/compute/test_evidence.py
tests/compute/test_tpus.py::test_a_run_in_flight_learns_that_google_took_its_vm
tests/compute/test_tpus.py::test_a_ttl_too_short_for_google_is_kept_by_the_host
tests/compute/test_tpus.py::test_under_random_faults_each_block_makes_one_slice_and_leaves_no_part
tests/compute/test_tpus.py::test_worker_0_ends_a_spot_slice_at_its_extended_deadline_and_reap_takes_the_rest
tests/contract/test_live.py
tests/contract/test_promises.py
tests/contract/test_scripted.py::test_a_stockout_fails_over_and_one_everywhere_says_so
tests/contract/test_scripted.py::test_ctrl_c_in_mid_creation_leaves_nothing
tests/contract/test_scripted.py::test_each_tier_is_granted_and_reported
tests/contract/test_scripted.py::test_each_worker_is_its_own_host_until_a_preemption
tests/contract/test_scripted.py::test_flex_start_waits_in_all_zones_and_keeps_the_first_granted
tests/contract/test_scripted.py::test_supervise_replaces_a_preempted_tpu_in_another_zone
tests/core/test_cli.py
tests/core/test_completion.py
tests/core/test_docstrings.py::test_an_example_runs
tests/core/test_examples.py
tests/core/test_health.py::test_an_outage_does_not_end_a_wait
tests/core/test_history.py::test_reap_and_every_kind_are_recorded_and_other_projects_are_not
tests/core/test_history.py::test_spend_is_split_among_days_without_the_pauses_and_follows_a_selection
tests/core/test_internals.py::test_jax_has_the_members_for_joining_a_cluster_and_for_gloo
tests/core/test_manual.py::test_users_get_the_emulator_as_a_fixture_that_reaches_their_scripts_and_leaves_no_guard
tests/core/test_notebooks_again.py
tests/core/test_progress.py::test_an_hour_of_asking_for_a_replacement_tells_each_failure_once
tests/core/test_reference.py::test_the_site_has_every_public_name_and_search_finds_it
tests/core/test_refusals.py::test_a_late_failure_gets_its_class_and_leaves_nothing
tests/core/test_remedies.py::test_any_other_refusal_rules_out_one_zone
tests/core/test_shell.py
tests/core/test_shell_runs.py
tests/core/test_slips.py::test_a_cell_takes_ranges_of_workers_and_warns_of_fetching_what_it_sends
tests/core/test_typing.py
tests/dashboard/test_browser.py
tests/dashboard/test_browser_claims.py
tests/dashboard/test_browser_input.py
tests/dashboard/test_browser_output.py
tests/dashboard/test_chips.py
tests/dashboard/test_detail.py::test_a_late_click_does_nothing_to_the_tpu_that_is_open_by_then
tests/dashboard/test_hosts.py
tests/dashboard/test_kinds.py::test_the_first_rows_do_not_wait_for_the_compute_client
tests/dashboard/test_runs_tab.py
tests/data/test_bucket_runs.py
tests/data/test_buckets.py::test_an_alternative_inherits_the_buckets_unless_it_has_its_own
tests/data/test_buckets.py::test_hosts_that_may_not_write_start_no_work
tests/data/test_outputs_in_buckets.py
tests/emulator/test_evidence.py
tests/emulator/test_gcloud.py
tests/emulator/test_hosts.py
tests/emulator/test_quotas.py
tests/hosts
tests/launched/test_deadline.py
tests/launched/test_runs.py
tests/layout/test_new_kind.py::test_it_gets_attach_fleet_a_card_a_tab_and_reap
tests/manifests/test_apply.py::test_an_immutable_field_is_refused_by_name_unless_replacing_is_allowed
tests/manifests/test_apply.py::test_an_interrupted_apply_can_be_run_again
tests/manifests/test_apply.py::test_apply_waits_for_what_a_killed_one_left_half_made
tests/manifests/test_corpus.py
tests/manifests/test_export.py::test_a_handle_loads_back_as_its_spec_and_an_attached_one_creates_the_same_again
tests/manifests/test_export.py::test_any_text_comes_back_as_it_was
tests/manifests/test_schemas.py
tests/manifests/test_updates.py::test_a_vm_runs_again_wherever_its_update_was_interrupted
tests/monitoring/test_idle_hosts.py
tests/monitoring/test_metrics.py::test_a_process_for_each_chip_is_read_on_listed_ports_or_on_the_usual_ones
tests/monitoring/test_metrics.py::test_a_silent_host_is_missing_and_a_connection_that_died_in_sleep_is_replaced
tests/monitoring/test_metrics.py::test_googles_tpu_info_reads_the_same_figures
tests/monitoring/test_metrics.py::test_one_sampler_records_while_nobody_is_connected_and_ends_with_its_host
tests/pools/test_lifecycle.py::test_a_busy_cluster_is_waited_out_to_create_change_and_delete
tests/sweeps
tests/system
tests/teardown/test_concurrency.py
tests/teardown/test_guard.py
tests/teardown/test_handover.py
tests/teardown/test_history_processes.py
tests/teardown/test_kills.py
tests/teardown/test_lagging_reads.py
tests/teardown/test_state_machine.py
tests/teardown/test_together.py
tests/teardown/test_ttl.py
tests/teardown/test_ttl_fallback.py
"""

# These are quick although SLOW covers them, so that `make test` tries every area at least once.
SMOKE = """
tests/capacity/test_supervising.py::test_a_preempted_tpu_is_removed_and_replaced_in_any_allowed_zone
tests/contract/test_promises.py::test_commands_files_and_functions_reach_every_host
tests/core/test_cli.py::test_ls_shows_a_table_and_reap_deletes_only_with_yes
tests/hosts/test_output.py
tests/hosts/test_pip.py
tests/sweeps/test_executor.py::test_cancelling_the_tasks_withdraws_their_requests
tests/sweeps/test_executor.py::test_a_spec_that_is_refused_fails_every_future
tests/sweeps/test_sweep.py::test_bad_configurations_are_refused_before_any_create
tests/teardown/test_guard.py::test_the_guard_tears_down_after_its_owner_logs_it_and_exits
"""


def covers(entry, node_id):
    """Whether the entry is this test, or a folder, file or function that holds it."""
    return node_id == entry or node_id.startswith((f"{entry}/", f"{entry}::", f"{entry}["))


def is_slow(node_id):
    slow = any(covers(entry, node_id) for entry in SLOW.split())
    return slow and not any(covers(entry, node_id) for entry in SMOKE.split())
