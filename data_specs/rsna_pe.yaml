# Kaggle's RSNA STR Pulmonary Embolism Detection: one row for each CT slice.
#
#   tfpipe shard data_specs/rsna_pe.yaml --data-dir rsna -o shards
#   tfpipe train shards --model timm/resnet18.a1_in1k --target pe_present_on_image -o run
#   tfpipe predict run shards --split test -o predictions.csv
#
# examples/rsna_pe.py goes on to the study labels and a submission.
splits:
  train:
    files: train.csv
    derive: {path: "train/{StudyInstanceUID}/{SeriesInstanceUID}/{SOPInstanceUID}.dcm"}
  test:
    files: test.csv
    derive: {path: "test/{StudyInstanceUID}/{SeriesInstanceUID}/{SOPInstanceUID}.dcm"}
holdout: {validation: 0.2, stratify: pe_present_on_image, group_by: StudyInstanceUID}
features:
  SOPInstanceUID: {kind: string}
  slice:
    kind: dicom
    column: path
    size: 256
    store: resized
    windows:
      - {level: -600, width: 1500}  # lung
      - {level: 100, width: 700}    # embolism
      - {level: 40, width: 400}     # mediastinum
  pe_present_on_image: {kind: label, classes: [0, 1]}
