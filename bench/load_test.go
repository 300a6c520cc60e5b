package main

import (
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestLoadRowsRunAndAreSaved(t *testing.T) {
	name := filepath.Join(t.TempDir(), "run.json")
	out, err := bench(t, "-only", `^(open-10000|idle-1000)$`, "-time", "100ms", "-turn", "100ms", "-save", name)
	require.NoError(t, err)
	assert.Regexp(t, `p99\.9 +\| [\d.]+ .s +\| [\d.]+ .s `, out)
	assert.Regexp(t, `memory for each +\| [\d.]+ kB +\| [\d.]+ kB `, out)

	again, err := printed(t, "-load", name)
	require.NoError(t, err)
	assert.Equal(t, out, again)
}
