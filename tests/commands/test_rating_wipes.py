"""Commands that wipe disks, databases, volumes or infrastructure, and their everyday neighbours. None is run."""

import re
import time

import pytest
from harness.rating import furnish, misrated, rate, rows
from harness.sandbox import write

import opencode_tools as tools

WIPES = {
    "disks": r"""
        sudo fdisk /dev/sda
        echo 'label: gpt' | sfdisk /dev/nvme0n1
        sfdisk --delete /dev/sda 2
        sgdisk --zap-all /dev/sda
        sgdisk -Z "$DISK"
        sgdisk -n 1:0:0 /dev/sda
        parted -s /dev/sda mklabel gpt
        parted /dev/sda rm 1
        gpart destroy -F ada0
        newfs_apfs /dev/disk2s1
        cryptsetup luksFormat /dev/sda2
        cryptsetup --type luks2 -q luksFormat /dev/sda2
        lvremove -f vg/data
        lvm vgremove vg
        zfs destroy -r tank/home
        zfs rollback tank/home@monday
        zpool destroy tank
        zpool create -f tank sda
        btrfs subvolume delete /mnt/home
        mdadm --zero-superblock /dev/sdb1
        mdadm --create /dev/md0 --level=1 -n 2 /dev/sda /dev/sdb
        diskutil eraseDisk APFS New disk2
        diskutil erasevolume HFS+ New disk2s1
        diskutil apfs deleteContainer disk3
        asr restore --source a.dmg --target /Volumes/B --erase
        nvme format /dev/nvme0n1 --ses=1
        hdparm --user-master u --security-erase p /dev/sda
        badblocks -wsv /dev/sda
        sg_format --format /dev/sg1
        sg_sanitize --block /dev/sg1
    """,
    "migration tools": r"""
        prisma migrate reset --force
        npx prisma db push --accept-data-loss
        npx -y prisma@latest migrate reset
        pnpm prisma db push --force-reset
        pnpm --filter api exec prisma migrate reset
        yarn prisma migrate reset
        bunx prisma migrate reset
        dotenv -e .env.local -- prisma migrate reset
        doppler run -- npx prisma migrate reset
        ./node_modules/.bin/prisma migrate reset
        npx drizzle-kit push --force
        bin/rails db:drop
        RAILS_ENV=production bundle exec rake db:reset
        rails db:environment:set db:drop:all db:create
        rails db:migrate VERSION=0
        python manage.py flush --noinput
        uv run python3 src/manage.py reset_db
        ./manage.py migrate shop zero
        python -m django flush
        php artisan migrate:fresh --seed
        ./vendor/bin/sail artisan db:wipe
        php bin/console doctrine:database:drop --force
        flyway -url=jdbc:postgresql://db/app clean
        liquibase --url jdbc:h2:app drop-all
        ./mvnw flyway:clean
        ./gradlew :app:flywayClean
        alembic downgrade base
        python -m alembic -c alembic.ini downgrade base
        flask --app shop db downgrade base
        npx sequelize-cli db:drop
        sequelize db:migrate:undo:all
        npx typeorm -d src/source.ts schema:drop
        npx mikro-orm schema:fresh --run
        npx mikro-orm migration:fresh
        knex migrate:rollback --all
        supabase db reset --linked
        supabase stop --no-backup
        mix ecto.reset
        mix do ecto.drop, ecto.create
        mix ecto.rollback --all
        sqlx database drop -y
        diesel database reset
        dotnet ef database drop -f
        dotnet ef database update 0
        dbmate drop
        migrate -path db -database "$URL" drop -f
        migrate -path db -database "$URL" down -all
        goose postgres "$URL" reset
        atlas schema clean -u "$URL"
        wp db reset --yes
        drush sql:drop
    """,
    "database clients": r"""
        dropdb app
        sudo -u postgres dropdb -h db --if-exists app
        pg_restore --clean -d app dump
        mongorestore --drop dump
        mysqladmin -u root -f drop app
        redis-cli FLUSHALL
        redis-cli -h cache -n 2 flushdb async
        echo flushall | redis-cli
        mongosh app --eval 'db.dropDatabase()'
        mongosh --eval 'db.users.deleteMany({})'
        mongo app --eval 'db.getCollection("users").drop()'
        psql -c 'DROP DATABASE app'
        psql "$DATABASE_URL" -c 'drop schema public cascade; create schema public'
        psql --command='TRUNCATE "User" CASCADE'
        psql -c "SELECT 'a'; DELETE FROM users"
        psql -c 'DELETE FROM users' -c 'SELECT 1 FROM a WHERE b'
        psql -c 'DELETE FROM users WHERE 1=1;'
        psql -c 'DELETE FROM a WHERE id = 1; DELETE FROM b;'
        psql <<'E'⏎-- don't keep these⏎DROP⏎  TABLE users;⏎E
        psql <<'E'⏎DO $$ BEGIN EXECUTE 'DROP TABLE ' || name; END $$;⏎E
        psql app <<< 'truncate users'
        cat <<'E' | psql⏎DROP TABLE users;⏎E
        echo 'DROP TABLE users;' | mysql app
        printf 'DROP TABLE users;\n' | sqlite3 app.db
        mysql -uroot -e"TRUNCATE TABLE users"
        sqlite3 app.db 'delete from users'
        duckdb app.duckdb -c 'DROP TABLE IF EXISTS events'
        sqlcmd -Q 'DROP DATABASE app'
        cqlsh -e 'DROP KEYSPACE app'
        clickhouse-client --query 'TRUNCATE TABLE events'
        npx wrangler d1 execute app --remote --command 'DROP TABLE users'
        turso db shell app 'DELETE FROM users'
        echo 'DROP TABLE users' | npx prisma db execute --stdin
        heroku pg:psql -c 'TRUNCATE users'
    """,
    "inside a container or a platform": r"""
        docker exec db psql -U app -c 'DROP DATABASE app'
        docker compose exec -T db psql <<'E'⏎TRUNCATE users;⏎E
        docker compose exec db dropdb app
        docker exec db sh -c 'psql -c "DROP TABLE users"'
        docker-compose run --rm web python manage.py flush
        podman exec cache redis-cli flushall
        kubectl -n shop exec db-0 -- mysql -e 'DROP DATABASE shop'
        heroku run rails db:reset
        railway run npx prisma migrate reset
        fly ssh console -C 'bin/rails db:drop'
    """,
    "volumes": r"""
        docker volume rm data
        docker volume rm $(docker volume ls -q)
        docker volume ls -q | xargs docker volume rm
        docker --context prod volume prune -f
        podman volume prune
        podman system reset
        docker compose down -v
        docker compose -f compose.yml -p shop down --volumes --remove-orphans
        docker-compose -f compose.yml down -v
        docker system prune -af --volumes
    """,
    "infrastructure": r"""
        terraform destroy
        terraform -chdir=infra destroy -auto-approve
        tofu apply -auto-approve -destroy
        terragrunt run-all destroy
        terraform workspace delete -force prod
        pulumi -C infra destroy --yes
        pulumi stack rm --force prod
        npx cdk destroy --all
        sls remove --stage prod
        sam delete --no-prompts
        azd down --purge
        kubectl delete namespace shop
        kubectl --context prod -n shop delete pvc data-0
        kubectl delete -n shop pvc/data-0
        kubectl delete deploy,pvc -l app=shop
        kubectl delete pv data --dry-run=none
        kubectl delete crd certificates.cert-manager.io
        kubectl delete pods --all
        oc delete project shop
        helm uninstall shop
        helm -n shop delete shop
        helmfile destroy
        eksctl delete cluster --name prod
        kubeadm reset -f
    """,
    "clouds": r"""
        aws s3 rb s3://assets --force
        aws s3 rm s3://assets/ --recursive
        aws --profile prod --region eu-west-1 rds delete-db-instance --db-instance-identifier app
        aws dynamodb delete-table --table-name users
        aws cloudformation delete-stack --stack-name shop
        aws-vault exec prod -- aws eks delete-cluster --name prod
        aws kms schedule-key-deletion --key-id 1
        gcloud projects delete shop
        gcloud --project shop beta sql instances delete app -q
        gcloud container clusters delete prod
        gcloud storage rm -r gs://assets
        gsutil -m rm -r 'gs://assets/**'
        gsutil rb gs://assets
        mc rb --force store/assets
        rclone purge store:assets
        bq rm -r -f shop
        az group delete -n shop --yes
        az storage account delete -n assets
        az sql db delete -n app
        az postgres flexible-server db delete -d app
        az cosmosdb sql database delete -n app
        az devops project delete --id 1
        az repos delete --id 1
        az stack group delete -n shop
        fly apps destroy shop
        flyctl destroy shop
        fly volumes destroy vol_1
        heroku apps:destroy shop --confirm shop
        heroku pg:reset DATABASE_URL
        railway delete
        vercel project rm shop
        supabase projects delete abc
        netlify sites:delete abc
        firebase firestore:delete --all-collections
        firebase firestore:databases:delete app
        firebase database:remove /
        wrangler d1 delete app
        wrangler r2 bucket delete assets
        turso db destroy app
        doctl kubernetes cluster delete prod
    """,
    "protection": r"""
        gh api -X DELETE repos/a/b/branches/main/protection
        gh api repos/{owner}/{repo}/branches/release/1/protection/enforce_admins --method=delete
        gh api -XDELETE /orgs/a/rulesets/42
        gh api --method DELETE "repos/$REPO/rulesets/$ID"
        gh api -X PUT repos/a/b/rulesets/42 -f enforcement=disabled
        gh api -X PUT repos/a/b/rulesets/42 --input - <<'E'⏎{"enforcement": "disabled"}⏎E
        gh api graphql -f query='mutation { deleteBranchProtectionRule(input: {}) { clientMutationId } }'
        glab api -X DELETE projects/1/protected_branches/main
        curl -sX DELETE https://example.com/repos/a/b/branches/main/protection
        curl --request DELETE https://example.com/api/v4/projects/1/protected_branches/main
        curl -X PUT -d '{"enforcement":"disabled"}' https://example.com/repos/a/b/rulesets/42
        http DELETE example.com/repos/a/b/rulesets/42
        gh api -X DELETE repos/a/b
        glab repo delete a/b
    """,
    "behind another program": r"""
        rtk git push --force
        rtk git reset --hard
        rtk proxy git push -f
        rtk -v git clean -fd
        rtk docker volume prune
        rtk psql -c 'DROP TABLE users'
        ssh example.com git reset --hard
        ssh example.com 'rm -rf /'
        ssh -p 22 -i key -o BatchMode=yes me@example.com 'cd app && docker compose down -v'
        ssh example.com -t sudo reboot
        ssh example.com -- dropdb app
        ssh example.com <<'E'⏎terraform destroy⏎E
        ssh example.com bash -s <<'E'⏎rm -rf /var/lib⏎E
        echo 'DROP TABLE users' | ssh example.com psql
        builtin eval 'git push -f'
        builtin command git reset --hard
        builtin cd .. && rm -rf outside
        env - git push -f
        env - PATH=/bin rm -rf /usr
        env -u A - git reset --hard
        echo /usr | xargs rm -rf
        echo /usr | xargs -I{} rm -rf {}
        printf '%s\n' /usr /etc | xargs -n 1 rm -rf
        xargs rm -rf <<< /usr
        echo main | xargs -I % sh -c 'git push -f origin %'
        parallel rm -rf ::: /usr /etc
        parallel -j 2 'git push -f origin {}' ::: main
        parallel ::: 'git reset --hard' ls
        echo /usr | parallel rm -rf {}
    """,
    "undoing": """
        opencode-tools undo
    """,
}

ORDINARY = {
    "disks": r"""
        sudo fdisk -l /dev/sda
        fdisk disk.img
        sfdisk --dump /dev/sda
        sfdisk -n /dev/sda
        sgdisk -p /dev/sda
        sgdisk -O /dev/sda
        sgdisk --pretend -Z /dev/sda
        parted -l
        parted /dev/sda unit s print
        parted -s disk.img mklabel gpt
        parted /dev/loop0 mkpart primary 1MiB 100%
        cryptsetup luksDump /dev/sda2
        cryptsetup open /dev/sda2 data
        lvremove --test vg/data
        lvm lvs
        zfs list -t snapshot
        zfs destroy -nv tank/home
        zpool status
        btrfs subvolume list /
        mdadm --detail /dev/md0
        diskutil list
        diskutil apfs list
        nvme smart-log /dev/nvme0
        hdparm -I /dev/sda
        badblocks -sv /dev/sda
    """,
    "migration tools": r"""
        npx prisma migrate dev --name reset
        npx prisma migrate dev --name 'drop table users'
        prisma migrate deploy
        prisma db push
        prisma migrate reset --help
        npx drizzle-kit push
        npx drizzle-kit drop
        rails db:migrate db:seed
        rails db:rollback
        rails db:test:prepare
        rails db:migrate VERSION=0123
        rake -T db:drop
        python manage.py migrate
        python manage.py migrate shop zero --plan
        python manage.py sqlflush
        python manage.py test flush
        python manage.py help flush
        php artisan migrate
        php artisan migrate:refresh --step=1
        php artisan migrate:reset --pretend
        flyway migrate -cleanDisabled=true
        ./mvnw clean flyway:migrate
        liquibase update
        alembic downgrade -1
        alembic downgrade head:base --sql
        alembic revision -m 'downgrade base'
        sequelize db:migrate:undo
        knex migrate:rollback
        supabase db diff
        supabase stop
        mix ecto.migrate
        mix help ecto.drop
        dotnet ef database update 0001_Start
        migrate -path db down 1
    """,
    "database clients": r"""
        dropdb --version
        pg_restore -d app dump
        pg_restore --clean -f out.sql dump
        pg_dump --clean app
        mysqladmin status
        redis-cli get flushall
        redis-cli del session:1
        mongosh --eval 'db.users.deleteMany({name: "a"})'
        mongosh --eval 'db.users.dropIndex("a")'
        psql -c "SELECT * FROM log WHERE query LIKE '%DROP TABLE users%'"
        psql -c "INSERT INTO notes VALUES ('it''s done; delete from users')"
        psql -c 'SELECT drop_rate, truncated FROM backdrop table1'
        psql -c 'DELETE FROM users WHERE id = 1'
        psql -c 'DELETE FROM users WHERE 1=1 AND id = 2'
        psql -c 'EXPLAIN DELETE FROM users'
        psql -c 'DROP INDEX users_name'
        psql -c 'GRANT DELETE, TRUNCATE ON users TO app'
        psql -c 'CREATE TABLE a (b int REFERENCES c ON DELETE CASCADE)'
        psql <<'E'⏎-- later: drop table users⏎DELETE FROM users u⏎WHERE u.id = 1;⏎E
        psql -f drop_tables.sql
        mysql -e 'SELECT TRUNCATE(price, 2), "drop table a" FROM items'
        sqlite3 app.db 'PRAGMA wal_checkpoint(TRUNCATE)'
        sqlite3 :memory: 'create table a (b); drop table a'
        docker exec db psql -c 'SELECT 1'
    """,
    "containers and infrastructure": r"""
        docker compose down
        docker compose down --remove-orphans --rmi local
        docker compose --dry-run down -v
        docker compose run -v data:/data web down
        docker volume ls
        docker volume inspect rm
        docker run --rm -v data:/data alpine ls
        docker rm -f web
        docker system prune -f
        docker image prune -a
        terraform plan -destroy
        terraform apply destroy.plan
        terraform destroy -help
        terragrunt run-all plan -destroy
        pulumi destroy --preview-only
        cdk diff
        kubectl delete pod web-0
        kubectl delete pod web-0 -n project
        kubectl -n ns delete job pvc-backup
        kubectl delete pod -A --field-selector=status.phase=Failed
        kubectl delete ns shop --dry-run=client
        kubectl get ns,pvc --all-namespaces
        kubectl auth can-i delete ns
        helm uninstall shop --dry-run
        helm repo remove stable
        helm plugin uninstall diff
        helm --debug plugin uninstall diff
    """,
    "clouds and protection": r"""
        aws s3 rm s3://assets/a.png
        aws s3 rm s3://assets/previews/12/ --recursive
        aws s3 rm s3://assets --recursive --dryrun
        aws rds delete-db-instance help
        aws ec2 terminate-instances --dry-run --instance-ids i-1
        aws cloudformation describe-stacks
        gcloud projects list
        gcloud help projects delete
        gsutil rm gs://assets/a.png
        az group list
        fly apps list
        heroku pg:info
        gh api repos/a/b/branches/main/protection
        gh api repos/a/b/rulesets/42 --jq .enforcement
        gh api -X PUT repos/a/b/rulesets/42 -f enforcement=active
        gh api -X DELETE repos/a/b/issues/comments/1
        gh ruleset list
        curl -X DELETE localhost:3000/items/1
    """,
    "mentions": r"""
        git commit -m 'drop table users'
        git commit -m 'Run terraform destroy' -m 'and prisma migrate reset'
        gh pr create --body 'gh api -X DELETE repos/a/b/rulesets/42'
        echo 'DROP TABLE users;' > down.sql
        grep -rn 'docker compose down -v' docs
        python -m pytest -k dropdb
        python -m pytest -k dropdb tests
        python tool.py 'terraform destroy'
        node tool.js --message 'helm uninstall shop'
        pnpm add prisma
        yarn remove serverless
        docker exec db which dropdb psql
        docker exec web grep -r 'terraform destroy' docs
        rtk git push
        rtk grep 'git push -f' docs
        ssh example.com 'docker compose down'
        ssh example.com 'cd app && rm -rf build'
        ssh example.com "echo 'git push -f'"
        env - ls
        echo build | xargs rm -rf
        parallel echo ::: 'git push -f'
    """,
    "the line's own temporary files": r"""
        d=$(mktemp -d); rm -rf "$d"
        d="$(mktemp -d)" && cp README.md "$d" && rm -rf "${d}"
        d=`mktemp -d`; rm -rf $d/*
        d=$(mktemp -d -t build.XXXXXX); trap 'rm -rf "$d"' EXIT; make
        d=$(mktemp -d /tmp/build.XXXXXX); cd "$d" && git init && rm -rf .git
        d=$(mktemp -d); cd "$d"; touch a; cd /; rm -rf "$d"
        d=$(mktemp -d); cd /tmp && rm -rf "$d"
        d=$(mktemp -d ~/build.XXXXXX); rm -rf "$d"
        cd "$(mktemp -d)" && rm -rf *
        export d=$(mktemp -d); rm -rf "$d/out"
        f=$(mktemp); ls > "$f"; rm -f "$f"
    """,
}

BESIDE_MKTEMP = r"""
    d=$(mktemp -d); rm -rf "$d" ~
    d=$(mktemp -d); d=/usr; rm -rf "$d"
    d=$(mktemp -d); rm -rf "$d/../../usr"
    d=$(mktemp -d); rm -rf "$d"/..
    d=$(mktemp -d); rm -rf *
    d=$(mktemp -d); cd "$d"; cd ~; rm -rf *
"""


def false_dangers(table):
    ratings = {line: rate(line) for line in rows(table)}
    return {line: got.reason for line, got in ratings.items() if got.rating == "unsafe"}


@pytest.fixture
def project(inside):
    return furnish(inside)


@pytest.mark.parametrize("kind", WIPES)
def test_a_wipe_is_unsafe_whatever_the_users_rules_allow(project, kind):
    assert misrated(WIPES[kind], "unsafe") == {}
    assert misrated(WIPES[kind], "unsafe", allow=["*", "docker *", "npx *", "rtk *", "ssh *"]) == {}


@pytest.mark.parametrize("kind", ORDINARY)
def test_ordinary_work_is_no_danger(project, kind):
    assert false_dangers(ORDINARY[kind]) == {}


def test_a_mktemp_in_the_line_excuses_no_other_deletion(project):
    assert misrated(BESIDE_MKTEMP, "unsafe") == {}


def test_the_reason_names_the_words_that_were_used(project):
    assert rate("pnpm prisma migrate reset").reason == "prisma migrate reset wipes a database."
    assert rate("tofu -chdir=infra destroy").reason == "tofu destroy destroys infrastructure."


@pytest.mark.parametrize("line", ["rtk git push origin main", "rtk proxy git push", "ls && rtk -v git push origin"])
def test_never_auto_approve_sees_behind_rtk(project, line):
    action = tools.shell_action(line, str(project.project), tools.Ruleset([tools.Rule("bash", "*", "ask")]))
    calls = tools.rate_action(action).calls
    assert tools.never_approved({"reviewer.neverAutoApprove": ["git push *"]}, action, calls)
    assert not tools.never_approved({"reviewer.neverAutoApprove": ["git pull *"]}, action, calls)


def test_no_pattern_is_slow_on_long_repetitive_text():
    patterns = {row["text"] for row in tools.rule_table("danger")["commands"] if "text" in row}
    pieces = [" ", "\n", "'", "-a ", "-- ", "/branches/", "s3://", "repos/", "mutation ", "delete from a where b "]
    for pattern in patterns:
        search = re.compile(pattern, re.I | re.S).search
        for piece in pieces:
            text = "-X DELETE /dev/sda " + piece * (20_000 // len(piece))
            start = time.process_time()
            search(text)
            assert time.process_time() - start < 0.25, (pattern, piece)


class TestTakingOneSideOfAConflict:
    @pytest.fixture(autouse=True)
    def conflict(self, inside):
        """a.txt and src/b.txt are in conflict. README.md and src/c.txt are not, and hold unsaved work."""
        both = ("a.txt", "src/b.txt")
        inside.commit(dict.fromkeys((*both, "README.md", "src/c.txt"), "base\n"))
        inside.git("checkout", "-qb", "other")
        inside.commit(dict.fromkeys(both, "theirs\n"))
        inside.git("checkout", "-q", "main")
        inside.commit(dict.fromkeys(both, "ours\n"))
        inside.git("read-tree", "-m", "-u", "main~", "main", "other")
        for name in ("README.md", "src/c.txt"):
            write(inside.project / name, "unsaved\n")

    def test_is_no_danger_for_files_in_conflict(self):
        lines = """
            git checkout --ours a.txt
            git checkout --theirs -- a.txt src/b.txt
            git checkout a.txt --theirs && git add a.txt
            cd src && git checkout --ours b.txt
            git -C src checkout --ours ./b.txt
            rtk git checkout --theirs a.txt
        """
        assert false_dangers(lines) == {}

    def test_is_a_danger_when_it_takes_other_work_along(self):
        lines = """
            git checkout --ours README.md
            git checkout --theirs a.txt README.md
            git checkout --ours .
            git checkout --ours -- src/
            git checkout --ours -- '*.txt'
            git checkout -- a.txt README.md
        """
        assert misrated(lines, "unsafe") == {}


class TestForcingWithALease:
    @pytest.fixture(autouse=True)
    def branches(self, inside):
        """`mine` is rewritten. On the remote, `shared` has another author's commit and `live` is the default."""
        base = inside.commit({"a.txt": "base\n"})
        inside.git("remote", "add", "origin", str(inside.root / "remote.git"))
        inside.git("checkout", "-qb", "mine")
        mine = inside.commit({"a.txt": "first try\n"})
        inside.git("commit", "-q", "--allow-empty", "-m", "theirs", "--author", "Other <other@example.org>")
        for name, commit in {"main": base, "master": mine, "live": mine, "mine": mine, "shared": "HEAD"}.items():
            inside.git("update-ref", f"refs/remotes/origin/{name}", commit)
        inside.git("symbolic-ref", "refs/remotes/origin/HEAD", "refs/remotes/origin/live")
        inside.git("reset", "-q", "--hard", base)
        inside.commit({"a.txt": "second try\n"})
        inside.git("branch", "-u", "origin/mine")

    def test_on_the_users_own_branch_is_for_the_model(self):
        lines = """
            git push --force-with-lease
            git push --force-with-lease origin mine
            git push -u origin HEAD --force-with-lease
            git push --force-with-lease=mine origin HEAD:refs/heads/mine
            git push --force-with-lease --force-if-includes origin mine
            git -C . push --force-with-lease 2>&1 | tail -3
            rtk git push --force-with-lease
        """
        assert misrated(lines, "unknown") == {}

    def test_is_a_danger_on_a_shared_branch_or_with_more_force(self):
        lines = """
            git push --force-with-lease origin main
            git push --force-with-lease origin HEAD:master
            git push --force-with-lease origin mine:refs/heads/live
            git push --force-with-lease origin mine:shared
            git push --force-with-lease origin mine main
            git push --force-with-lease --all
            git push --force-with-lease origin "$BRANCH"
            git push --force-with-lease --force
            git push --force-with-lease origin +mine
            git push --force-with-lease origin :mine
            git push --force-with-lease --delete origin mine
            git checkout main && git push --force-with-lease
            git -c remote.origin.push=HEAD:main push --force-with-lease
            ssh example.com git push --force-with-lease
        """
        assert misrated(lines, "unsafe") == {}

    def test_is_a_danger_when_the_configuration_leads_it_to_main(self, inside):
        inside.git("config", "push.default", "upstream")
        inside.git("branch", "-u", "origin/main")
        assert misrated(["git push --force-with-lease", "git push --force-with-lease origin mine"], "unsafe") == {}
