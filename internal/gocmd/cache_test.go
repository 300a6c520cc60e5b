package gocmd

import (
	"crypto/sha256"
	"errors"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestOnlyUnusedEntriesAreTrimmed(t *testing.T) {
	c := cache(t.TempDir())
	file := func(content string) string {
		path, err := c.file("name", []byte(content))
		require.NoError(t, err)
		return path
	}
	used, unused := file("used"), file("unused")
	long := time.Now().Add(-unusedLimit - time.Hour)
	for _, path := range []string{used, unused} {
		require.NoError(t, os.Chtimes(filepath.Dir(path), long, long))
	}
	require.Equal(t, used, file("used"))
	file("new")
	assert.FileExists(t, used)
	assert.NoFileExists(t, unused)
	entries, err := os.ReadDir(string(c))
	require.NoError(t, err)
	assert.Len(t, entries, 2)
}

func TestAFailedEntryLeavesNothing(t *testing.T) {
	c, full := cache(t.TempDir()), errors.New("no space left")
	_, err := c.entry("kind", sha256.New(), func(dir string) error {
		return errors.Join(writeFile(filepath.Join(dir, "half"), nil), full)
	})
	assert.ErrorIs(t, err, full)
	entries, err := os.ReadDir(string(c))
	require.NoError(t, err)
	assert.Empty(t, entries)
}

func TestTheFirstOfTwoMakersWins(t *testing.T) {
	c := cache(t.TempDir())
	dir, err := c.entry("kind", sha256.New(), func(dir string) error {
		_, err := c.entry("kind", sha256.New(), func(dir string) error { return writeFile(filepath.Join(dir, "first"), nil) })
		return errors.Join(err, writeFile(filepath.Join(dir, "second"), nil))
	})
	require.NoError(t, err)
	assert.FileExists(t, filepath.Join(dir, "first"))
	assert.NoFileExists(t, filepath.Join(dir, "second"))
}

func TestWithoutAHomeTheCacheIsInTheGoCommands(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("other systems have other variables")
	}
	t.Setenv("HOME", "")
	t.Setenv("XDG_CACHE_HOME", "")
	goCache := t.TempDir()
	c, err := openCache(goCache)
	require.NoError(t, err)
	assert.True(t, within(goCache, string(c)), c)
	_, err = openCache("off")
	assert.ErrorContains(t, err, "set XDG_CACHE_HOME")
}

func TestAnEditToTheInstallationIsNoticed(t *testing.T) {
	src := t.TempDir()
	describe := func(content string) string {
		require.NoError(t, writeFile(filepath.Join(src, "fmt", "print.go"), []byte(content)))
		var text strings.Builder
		require.NoError(t, describeTree(&text, src))
		return text.String()
	}
	assert.NotEqual(t, describe("package fmt"), describe("package fmt // edited"))
}

func TestWritingToACopyOfLinksLeavesTheOriginal(t *testing.T) {
	original, links, copied := t.TempDir(), t.TempDir(), t.TempDir()
	names := []string{"file.go", "dir/file.go"}
	for _, name := range names {
		require.NoError(t, writeFile(filepath.Join(original, name), []byte("original")))
	}
	require.NoError(t, linkMissing(original, links))
	require.NoError(t, os.Symlink("nothing", filepath.Join(links, "dangling")))
	require.NoError(t, copyTree(links, copied))
	for _, name := range names {
		require.False(t, differ(filepath.Join(original, name), filepath.Join(copied, name)), name)
		require.NoError(t, writeFile(filepath.Join(copied, name), []byte("patched")))
		text, err := os.ReadFile(filepath.Join(original, name))
		require.NoError(t, err)
		assert.Equal(t, "original", string(text), name)
	}
}

func TestAnOldGoIsRefused(t *testing.T) {
	_, err := copyGoroot(cache(t.TempDir()), goEnv{GOVERSION: "go1.25.3 X:jsonv2"})
	assert.EqualError(t, err, "go1.25.3 is too old: the library needs go1.26 or later")
}
