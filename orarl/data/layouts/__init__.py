"""Reads public data sets, as their authors lay them out, into the fields that `orarl.data.record_fields` knows."""
