package settings

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"
)

// rulesVariable is not in the table of variables, since case matters in a file's name and an error
// has more to say than what the variable takes.
const rulesVariable = "SDP_RULES"

const maxRulesFile = 1 << 20

// readRules returns the rules that a value of SDP_RULES holds or names.
func readRules(raw string) (rules Rules, err error) {
	value := strings.TrimFunc(raw, isPadding)
	if word := strings.ToLower(value); isDefault(word) || isOff(word) {
		return nil, nil
	}
	path, isFile := strings.CutPrefix(value, "@")
	if isFile {
		path = strings.TrimFunc(path, isPadding)
		value, err = readRulesFile(path)
	}
	if err == nil {
		rules, err = parseRules(value, isFile)
	}
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok { // Its text has the name unquoted.
		err = fmt.Errorf("the file can't be read: %w", pathErr.Err)
	} else if err != nil && !isFile && strings.IndexAny(value, "/.") == 0 {
		err = errors.New(`expected rules, or "@" before the name of a file`)
	}
	if err != nil {
		return nil, fmt.Errorf("%s=%s is not valid: %w", rulesVariable, quote(raw), err)
	}
	if isFile {
		for i := range rules {
			rules[i].place += " of " + quote(path)
		}
	}
	return rules, nil
}

func readRulesFile(path string) (string, error) {
	if path == "" {
		return "", errors.New(`expected the name of a file after "@"`)
	}
	// Opening a pipe or a device could block every Dial and Listen for ever.
	if info, err := os.Stat(path); err != nil {
		return "", err
	} else if !info.Mode().IsRegular() {
		return "", errors.New("expected a regular file, not a directory, a pipe, a socket or a device")
	}
	f, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer f.Close()
	content, err := io.ReadAll(io.LimitReader(f, maxRulesFile+1))
	switch text := string(content); {
	case err != nil:
		return "", err
	case len(text) > maxRulesFile:
		return "", fmt.Errorf("the file is larger than %d MiB", maxRulesFile>>20)
	case strings.Contains(text, "\x00"):
		return "", errors.New("the file is binary or UTF-16: save it as UTF-8 text")
	default:
		return text, nil
	}
}
