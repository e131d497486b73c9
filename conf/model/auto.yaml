# Any hub id or folder: model=auto model.name_or_path=./my-checkpoint
name: auto
name_or_path: null
