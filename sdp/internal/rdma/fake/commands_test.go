package fake

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestTheFunctionsThatMustNotWaitExist(t *testing.T) {
	for _, name := range mustNotWait {
		parts := regexp.MustCompile(`^(\w+)\.\((\*\w+)\)\.(\w+)$`).FindStringSubmatch(name)
		require.NotNil(t, parts, name)
		files, err := filepath.Glob(filepath.Join("..", strings.TrimPrefix(parts[1], "rdma"), "*.go"))
		require.NoError(t, err)
		var source []byte
		for _, file := range files {
			text, err := os.ReadFile(file)
			require.NoError(t, err)
			source = append(source, text...)
		}
		assert.NotZero(t, strings.Count(string(source), " "+parts[2]+") "+parts[3]+"("), "there is no %s", name)
	}
}
