package testkit

import (
	"bytes"
	"io"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestPatternFormsAgree(t *testing.T) {
	const n = 2*Period + 7
	streamed, err := io.ReadAll(io.LimitReader(new(Stream), n))
	require.NoError(t, err)
	require.Equal(t, streamed, Pattern(0, n))
	require.Equal(t, streamed[5:], PatternAt(5, n-5))
	require.Equal(t, streamed[Period-1:][:100], PatternAt(Period-1, 100))
	require.NotEqual(t, Pattern(1, 100), Pattern(2, 100))
}

func TestPatternCatchesDamage(t *testing.T) {
	sent := Pattern(0, 2*Period)
	_, err := new(Stream).Write(sent)
	require.NoError(t, err)

	const at = Period + 100
	for name, damaged := range map[string][][]byte{
		"gap":    {sent[:at], sent[at+4096:]},
		"repeat": {sent[:at], sent[at-4096:]},
		"change": {sent[:at], {^sent[at]}, sent[at+1:]},
	} {
		_, err = new(Stream).Write(bytes.Join(damaged, nil))
		require.ErrorIs(t, err, ErrWrongBytes, name)
	}
}
