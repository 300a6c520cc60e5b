package settings

import (
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"unicode"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func mustRules(t *testing.T, value string) Rules {
	t.Helper()
	s, err := readOnly(t, rulesVariable, value)
	require.NoError(t, err)
	return s.Rules
}

// meaning returns the rules without what only tells how they were written.
func meaning(rules Rules) (bare Rules) {
	for _, r := range rules {
		r.place, r.text = "", ""
		bare = append(bare, r)
	}
	return bare
}

const sampleRules = "dial 10.1.0.0/16 rdma; any *:22 tcp"

var sampleMeaning = Rules{
	{Transports: RDMA.Only(), roles: Dial, prefix: netip.MustParsePrefix("10.1.0.0/16"), ports: allPorts},
	{Transports: TCP.Only(), roles: Dial | Listen, ports: portRange{22, 22}},
}

func TestSpellingsOfRules(t *testing.T) {
	for _, value := range []string{
		sampleRules, "DIAL 10.1.0.0/16 RDMA;Any *:22 Tcp;", `"dial 10.1.0.0/16 rdma; any :22 tcp"`,
		" dial\t10.1.0.0 / 16  rdma ;; any * : 22\u00a0tcp, # the rest; is a comment",
		"dial 10.1.2.3/16:* rdma\nany *:22 - 22 tcp", "dial [::ffff:10.1.0.0]/112:0-65535 rdma; any *:022 tcp",
	} {
		assert.Equal(t, sampleMeaning, meaning(mustRules(t, value)), "%q", value)
	}
	want := Rules{{Transports: RDMA.Only() | TCP.Only(), roles: Listen, prefix: netip.MustParsePrefix("fd00::/64"), ports: portRange{80, 89}}}
	for _, target := range []string{"[fd00::/64]:80-89", "[FD00::]/64:80-89", "fd00::/64:80-89", "[ fd00:: / 64 ] : 80 - 89"} {
		for _, transports := range []string{"rdma,tcp", "tcp , rdma", "rdma tcp"} {
			assert.Equal(t, want, meaning(mustRules(t, "listen "+target+" "+transports)), target)
		}
	}
	for _, value := range []string{"", " ", "Auto", "off", "# nothing", ";"} {
		assert.Empty(t, mustRules(t, value), "%q", value)
	}
}

func TestWhatARuleMatches(t *testing.T) {
	for _, c := range []struct {
		rule    string
		role    Role
		yes, no string
	}{
		{"dial *", Dial, "10.0.0.1:1 [fd00::1]:65535", ""},
		{"dial *", Listen, "", "10.0.0.1:1"},
		{"listen *", Dial, "", "10.0.0.1:1"},
		{"any 10.1.0.0/16", Dial, "10.1.0.0:1 10.1.255.255:1 [::ffff:10.1.0.1]:1", "10.2.0.0:1 10.0.255.255:1 [::a01:1]:1"},
		{"any 10.1.0.7:80", Dial, "10.1.0.7:80", "10.1.0.7:81 10.1.0.8:80"},
		{"any *:80-89", Dial, "10.0.0.1:80 [::1]:89", "10.0.0.1:79 10.0.0.1:90"},
		{"any 0.0.0.0/0", Dial, "10.0.0.1:1", "[fd00::1]:1"},
		{"any ::/0", Dial, "[fd00::1]:1", "10.0.0.1:1 [::ffff:10.0.0.1]:1"},
		{"any fe80::/10", Dial, "[fe80::1%eth0]:1 [fe80::1%7]:1", "[fd00::1]:1"},
		{"any fd00::1:22", Dial, "[fd00::1:22]:1", "[fd00::1]:22"},
		{"any [fd00::1]", Dial, "[fd00::1]:1", "[fd00::2]:1"},
		{"any 127.0.0.1", Dial, "0.0.0.0:1", "[::]:1"},
		{"any ::1", Dial, "[::]:1", "0.0.0.0:1"},
		{"any 10.1.0.0/16", Listen, "10.1.0.1:1 10.1.0.1:0", "0.0.0.0:1 [::]:1"},
		{"any 0.0.0.0/1", Listen, "10.1.0.1:1", "0.0.0.0:1 [::]:1"},
		{"any 0.0.0.0:80", Listen, "0.0.0.0:80 [::]:80", "10.1.0.1:80"},
		{"any ::/0", Listen, "0.0.0.0:80 [::]:80 [::1]:80", "10.1.0.1:80"},
		{"any *", Listen, "0.0.0.0:80 [::]:0", ""},
		{"any *:0-1023", Listen, "[::]:1 [::]:1023", "[::]:0"},
	} {
		rules := mustRules(t, c.rule+" tcp")
		for _, addr := range strings.Fields(c.yes) {
			assert.NotNil(t, rules.Match(c.role, netip.MustParseAddrPort(addr)), "%s, %s", c.rule, addr)
		}
		for _, addr := range strings.Fields(c.no) {
			assert.Nil(t, rules.Match(c.role, netip.MustParseAddrPort(addr)), "%s, %s", c.rule, addr)
		}
	}
}

func TestTheFirstMatchWins(t *testing.T) {
	rules := mustRules(t, sampleRules)
	assert.Equal(t, "rule 1 (dial 10.1.0.0/16 rdma)", rules.Match(Dial, netip.MustParseAddrPort("10.1.0.1:22")).String())
	assert.Equal(t, "rule 2 (any *:22 tcp)", rules.Match(Listen, netip.MustParseAddrPort("10.1.0.1:22")).String())
}

func TestHiddenRules(t *testing.T) {
	for value, want := range map[string]bool{
		sampleRules: false, "dial * tcp; any * shm": false, "any 0.0.0.0/0 tcp; any * shm": false,
		"any 10.1.0.0/16 tcp; any 10.1.0.0/15 shm": false, "any 0.0.0.0/1 tcp; listen 0.0.0.0 shm": false,
		"any * tcp; dial *:22 shm": true, "dial 10.0.0.0/8:1-99 tcp; dial 10.1.0.1:22 shm": true,
	} {
		hidden, _ := mustRules(t, value).Hidden()
		assert.Equal(t, want, hidden != nil, value)
	}
}

func TestBadRules(t *testing.T) {
	for want, rules := range map[string][]string{
		"the role dial, listen or any":       {"connect * tcp", "*:22 tcp", "tcp"},
		"a role, an address and transports":  {"dial", "dial tcp", "dial *:22", "dial * : 22"},
		`"*", an IP address or a prefix`:     {"dial db.example:5432 tcp", "dial 10.1.* tcp", "dial 10.0.0.1 22 tcp", "dial fd00::1 :22 tcp", "dial [::1 tcp", "dial 22 tcp", "dial 010.0.0.1 tcp"},
		"an address without a zone":          {"dial fe80::1%eth0 tcp", "dial [fe80::%eth0/64]:1 tcp"},
		"a prefix length from 0 to 32":       {"dial 10.0.0.0/33 tcp", "dial 10.0.0.0/ tcp", "dial 10.0.0.0/255.0.0.0 tcp", "dial 10.0.0.0/1 6 tcp"},
		"a prefix length from 96 to 128":     {"dial ::ffff:10.0.0.0/8 tcp"},
		"a port from 1 to 65535":             {"dial *:0 tcp", "dial *: tcp", "dial *:65536 tcp", "dial *:ssh tcp", "dial *:9-8 tcp", "dial *:80,443 tcp", "dial *:-1 tcp"},
		`"all", "default" or a list of shm,`: {"dial * udp", "dial * tcp,default", "dial * rdma any *:22 tcp"},
	} {
		for _, rule := range rules {
			_, err := readOnly(t, rulesVariable, "any *:1 tcp; "+rule)
			require.ErrorContains(t, err, `SDP_RULES="any *:1 tcp; `+rule+`" is not valid: rule 2, "`+rule+`": expected `+want)
		}
	}
	_, err := readOnly(t, rulesVariable, "/etc/sdp.rules")
	require.ErrorContains(t, err, `"@" before the name of a file`)
}

func writeRules(t *testing.T, content string) string {
	path := filepath.Join(t.TempDir(), "My Rules")
	require.NoError(t, os.WriteFile(path, []byte(content), 0o600))
	return path
}

func TestRulesFiles(t *testing.T) {
	const plain = "# storage; caf\xe9\ndial 10.1.0.0/16 rdma\n\n \t\nany *:22 tcp # ssh\n"
	for _, content := range []string{
		plain, strings.ReplaceAll(plain, "\n", "\r\n"), strings.ReplaceAll(plain, "\n", "\r"), "\ufeff" + plain,
		strings.TrimSuffix(plain, " # ssh\n"), "\ufeffdial 10.1.0.0/16 rdma\r\n\r\n\r\n\r\nany *:22 tcp",
	} {
		path := writeRules(t, content)
		rules := mustRules(t, ` "@`+path+"\"\r\n")
		require.Equal(t, sampleMeaning, meaning(rules), "%q", content)
		assert.Equal(t, "line 5 of "+quote(path)+" (any *:22 tcp)", rules[1].String(), "%q", content)
	}
	assert.Empty(t, mustRules(t, "@"+writeRules(t, "")))
	assert.Len(t, mustRules(t, "@"+writeRules(t, strings.Repeat("any * tcp\n", maxRules))), maxRules)
}

func TestBadRulesFiles(t *testing.T) {
	for path, want := range map[string]string{
		"":          `expected the name of a file after "@"`,
		t.TempDir(): "expected a regular file",
		os.DevNull:  "expected a regular file",
		writeRules(t, "\r\nany * tpc\x1b[2J\r\n"):                `line 2, "any * tpc\x1b[2J": expected`,
		writeRules(t, strings.Repeat("#", maxRulesFile+1)):       "the file is larger than 1 MiB",
		writeRules(t, strings.Repeat("x", maxRulesFile)):         `xx"...: expected the role`,
		writeRules(t, strings.Repeat("any * tcp\n", maxRules+1)): "more than 10000 rules",
		writeRules(t, "\xff\xfea\x00n\x00y\x00"):                 "save it as UTF-8",
	} {
		_, err := readOnly(t, rulesVariable, "@"+path)
		require.ErrorContains(t, err, want)
		assert.Less(t, len(err.Error()), 1000)
	}
}

func TestARulesFileIsReadUntilItIsValid(t *testing.T) {
	path := filepath.Join(t.TempDir(), "rules")
	_, err := readOnly(t, rulesVariable, "@"+path)
	require.ErrorIs(t, err, fs.ErrNotExist)

	require.NoError(t, os.WriteFile(path, []byte(sampleRules), 0o600))
	for _, level := range []string{"", "", "warn"} {
		t.Setenv("SDP_LOG", level)
		s, err := Read()
		require.NoError(t, err)
		assert.Equal(t, sampleMeaning, meaning(s.Rules))
		require.NoError(t, os.RemoveAll(path))
	}
	assert.Equal(t, "@"+path, Given()[rulesVariable])
}

func FuzzRules(f *testing.F) {
	f.Add(sampleRules)
	f.Add("\ufeff# all\r\nLISTEN [fd00::/64] : 80-89 rdma, tcp\r\n\r\nany ::ffff:10.0.0.1 default")
	f.Add("dial [fe80::1%eth0]/64:* all\x1b")
	f.Fuzz(func(t *testing.T, text string) {
		printable := func(s string) {
			require.False(t, strings.ContainsFunc(s, func(r rune) bool { return !unicode.IsPrint(r) }), "%q", s)
		}
		rules, err := parseRules(text, true)
		if err != nil {
			printable(err.Error())
			return
		}
		for i, r := range rules {
			printable(r.String())
			again, err := parseRules(r.text, false)
			require.NoError(t, err)
			require.Equal(t, meaning(rules[i:i+1]), meaning(again), "what we print must mean the same")
			if r.roles&Listen != 0 && (r.namesWildcard() || !r.prefix.Addr().IsUnspecified()) {
				require.NotNil(t, again.Match(Listen, netip.AddrPortFrom(r.prefix.Addr(), r.ports.last)))
			}
		}
	})
}
