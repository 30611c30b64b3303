"""The routes with which trainers change a running model. `weight_update_dir` turns them on."""
