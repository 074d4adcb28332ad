"""References that an English encoder must never refuse. A model wrote them for these tests."""

_TEXTS = {
    "clinical shorthand": """
pt c/o SOB x2d, hx CHF, dx NSTEMI, tx asa 325 po qd
67 yo m w/ htn, hld, dm2 p/w cp rad to l arm, neg trop x2
s/p lap chole pod 2, tol po, amb indep, d/c home in am
a&o x3, nad, perrla, eomi, rrr no mrg, ctab, abd soft nt nd
metoprolol tartrate 25 mg po bid, lisinopril 10 mg po daily, atorvastatin 40 mg qhs
vanc zosyn d3, bcx ngtd, ucx e coli, wbc downtrending, afebrile
cont heparin gtt, npo p mn, cath in am, f/u echo, lytes prn
no acute cardiopulmonary process
bibasilar atelectasis, mild cardiomegaly, no pneumothorax
status post total abdominal hysterectomy, bilateral salpingo oophorectomy
diabetes mellitus, angina pectoris, pectus excavatum, spina bifida occulta
ductal carcinoma in situ, comedo necrosis, margins negative
placenta previa, hyperemesis gravidarum, pre eclampsia, anemia
nkda. pmh gerd, copd, osa on cpap. psh appy. sh etoh occ, denies ivdu
amoxicillin clavulanate, azithromycin, ceftriaxone, metronidazole, ondansetron
tab paracetamol 500 mg tds pc, cap omeprazole 20 mg od ac, syr lactulose hs
ii gtt ou qid prn, i tab sl stat, ung ad lib, non rep
nausea, emesis, diarrhea, melena, hematuria, dysuria, vertigo
flexor digitorum profundus, extensor carpi radialis longus, vena cava inferior
tinea pedis, alopecia areata, acne vulgaris, molluscum contagiosum
hgb 9.1 plt 210 na 134 k 4.1 cr 1.3 bun 22 inr 1.1 alk phos nl
ivf ns at 125, kcl repl, mag ox, dvt ppx sqh, gi ppx ppi, dispo tele
lle edema, neg homans, dp pt pulses palp bilat, sens intact
dementia, delirium, aphasia, ataxia, agnosia, apraxia
lumbar spinal stenosis, grade i anterolisthesis, disc protrusion
normal sinus, normal axis, normal intervals, no ectopy
ca colon mets liver, on folfox, cea rising, plan pet ct
sepsis sec to uti, aki on ckd, afib rvr on dilt, hypona
""",
    "names": """
Johann Wolfgang von Goethe
Universidad Nacional Autónoma de México
Ludwig Mies van der Rohe and Charles de Gaulle
María de los Ángeles García de la Cruz
Société nationale des chemins de fer français
Bundesministerium für Wirtschaft und Klimaschutz
Leonardo di ser Piero da Vinci
Nguyễn Thị Minh Khai, Trần Hưng Đạo, Lê Lợi
Лев Николаевич Толстой
村上春樹
Pyotr Ilyich Tchaikovsky, Sergei Rachmaninoff, Dmitri Shostakovich
Rio de Janeiro, São José dos Campos, Foz do Iguaçu, Juiz de Fora
gabriel garcia marquez
johann sebastian bach
santiago de compostela
miguel de cervantes saavedra
jose luis rodriguez zapatero
mohammed bin rashid al maktoum
kuala lumpur, jakarta, surabaya, bandung, medan
giuseppe verdi, giacomo puccini, gaetano donizetti, vincenzo bellini
borussia mönchengladbach 2, eintracht frankfurt 1
Sveti Jurij v Slovenskih goricah.
Le nozze di Figaro
Cien años de soledad
Escherichia coli, Staphylococcus aureus, Klebsiella pneumoniae, Candida albicans
Quercus robur, Fagus sylvatica, Betula pendula, Pinus sylvestris
spaghetti alla carbonara, risotto ai funghi, panna cotta, tiramisu
coq au vin, pommes frites, crème brûlée
chicken tikka masala, aloo gobi, saag paneer, garlic naan
""",
    "code": r"""
for item in items: total += price(item) if item else 0
def area(radius): return math.pi * radius ** 2
SELECT nome, cognome FROM clienti WHERE citta LIKE 'Roma' ORDER BY cognome
select count ( * ) from singer where age > 30 group by country
sudo apt install libssl-dev zlib1g-dev && make -j4 && sudo make install
git rebase -i origin/main && git push --force-with-lease
tar xzvf data.tar.gz; cd data; ls -la | grep csv | wc -l
kubectl get pods -n kube-system -o wide
import numpy as np; import pandas as pd; import seaborn as sns
public static void main ( String [ ] args ) throws IOException
<div class="nav"><a href="/home">Home</a><span id="logo"></span></div>
{"nombre": "Juan", "ciudad": "Madrid", "edad": 31}
\frac{a}{b} + \sum_{i=1}^{n} \alpha_i \cdot \sin \theta
mov eax, ebx; xor ecx, ecx; push ebp; call printf; pop ebp; ret
(defun fact (n) (if (zerop n) 1 (* n (fact (1- n)))))
CC(C)Cc1ccc(cc1)C(C)C(O)O
atg gcc att gta atg ggc cgc tga aag ggt gcc cga tag
MKTAYIAKQRQISFVKSHFSRQLEERLGLIEVQAPILSRVGDGTQDNLSGAEKAVQVKVKALPDAQFEVV
e4 e5 Nf3 Nc6 Bb5 a6 Ba4 Nf6 O-O Be7
name[Alimentum], area[city centre], familyFriendly[no]
int len ; char buf ; void * ptr ; unsigned long val ; goto err ;
pip install torch numpy scipy pandas matplotlib seaborn tqdm
var elem ; let idx ; const dir ; async def main ; elif ; esac ; done
sin x cos y plus tan z over log n minus exp t
https://example.org/de/nachrichten/die-bruecke-bleibt-geschlossen
""",
    "informal and unusual English": """
lol idk tbh, gonna b late, brb ttyl
omg u r sooo funny haha luv ya xoxo
nah fam dat ain't it, finna dip rn fr fr
ye cannae shove yer granny aff a bus
Whan that Aprille with his shoures soote
wherefore art thou romeo, deny thy father
THE BRIDGE STAYS CLOSED UNTIL MONDAY
Bridge Stays Closed Until Monday, Council Says
teh brige iz closd untill munday becuz of watter
um uh so yeah i mean like uh you know um
habeas corpus, mens rea, prima facie, res ipsa loquitur, bona fide
The sign said "die Brücke bleibt geschlossen", so we took the ferry.
The word 你好 means hello, and 谢谢 means thank you.
2 cups flour, 1 tsp salt, 3 tbsp olive oil, oregano, parmesan
a zebra, a giraffe, a gorilla, a llama, a koala
piano, cello, viola, oboe, tuba, piccolo, marimba
allegro ma non troppo, andante con moto
do re mi fa sol la ti do
ha ha ha ha ha ha ha ha ha ha ha ha
EBITDA up 12 pct yoy, capex flat, fcf neg, guidance cut
k2tog, yo, ssk, p2, rep from * to end
entailment
positive, negative, neutral, positive
a man in a red hat rides a camel
12 345,67 + 89 000,10 = 101 345,77
😀 😀 🎉 🎉 👍 👍 🙏 🙏 🔥 🔥 💯 💯
α = 0.05, β = 0.2, μ ± σ, Δx → 0, λ ∈ Ω
""",
}

ENGLISH = {kind: texts.strip().splitlines() for kind, texts in _TEXTS.items()}
